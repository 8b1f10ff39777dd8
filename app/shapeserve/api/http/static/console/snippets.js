// A request as a curl command or as Python. A key is read from the environment, and never written.

import { urlOf } from "./api.js";
import { needsApiKey } from "./keys.js";

const KEY_VARIABLE = "SHAPESERVE_API_KEY";
const MOST_ARGUMENT_CHARACTERS = 30_000; // Linux takes 128 KiB in one argument

export function asCurl({ path, body, headers, saveAs, streams }) {
  const isFile = body instanceof File;
  const isPiped = !isFile && body.length > MOST_ARGUMENT_CHARACTERS;
  const source = isFile ? shellWord(`@./${body.name}`) : "@-";
  const lines = [
    isPiped && `printf %s ${shellWord(body)} |`,
    `curl ${streams ? "-N " : ""}--fail-with-body ${shellWord(urlOf(path))}`,
    needsApiKey() && `-H "authorization: Bearer $${KEY_VARIABLE}"`,
    ...Object.entries(headers).map(([name, value]) => `-H ${shellWord(`${name}: ${value}`)}`),
    isFile || isPiped ? `--data-binary ${source}` : `--data-raw ${shellWord(body)}`,
    saveAs && `-o ${shellWord(`./${saveAs}`)}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

export function asPython(request) {
  return request.streams ? withClient(request) : withHttpx(request);
}

function withClient({ id, query, body, headers }) {
  const isFile = body instanceof File;
  // The client would send a decoded string as plain text, without its quotes.
  const isJson = !isFile && headers["content-type"].includes("json") && !/^\s*"/.test(body);
  const text = () => (isJson ? `json.loads(${textLiteral(body)})` : textLiteral(body));
  const key = needsApiKey() ? `, api_key=os.environ["${KEY_VARIABLE}"]` : "";
  const parameters = literal(query) === "{}" ? "" : `, query=${literal(query)}`;
  const imports = [
    isJson && "import json",
    needsApiKey() && "import os",
    isFile && "from pathlib import Path",
  ];
  const call = [
    `body = ${isFile ? `Path(${literal(body.name)})` : text()}`,
    `with Client(${literal(urlOf("").slice(0, -1))}${key}) as client:`,
    `    for event in client.events(${literal(id)}, body${parameters}):`,
    "        print(event, flush=True)",
  ];
  return script(imports, ["from shapeserve import Client"], call);
}

function withHttpx({ path, body, json, headers, saveAs }) {
  const isFile = body instanceof File;
  const given = [
    needsApiKey() && `"authorization": "Bearer " + os.environ["${KEY_VARIABLE}"]`,
    ...Object.entries(json ? {} : headers).map((pair) => pair.map(literal).join(": ")),
  ].filter(Boolean);
  const content = () => (isFile ? `Path(${literal(body.name)}).read_bytes()` : textLiteral(body));
  const imports = [needsApiKey() && "import os", (isFile || saveAs) && "from pathlib import Path"];
  const call = [
    "reply = httpx.post(",
    `    ${literal(urlOf(path))},`,
    given.length > 0 && `    headers={${given.join(", ")}},`,
    json ? `    json=${literal(json)},` : `    content=${content()},`,
    "    timeout=300,",
    ")",
    "if reply.is_error:",
    "    raise RuntimeError(reply.text)",
    saveAs ? `Path(${literal(saveAs)}).write_bytes(reply.content)` : "print(reply.text)",
  ];
  return script(imports, ["import httpx"], call);
}

function script(...blocks) {
  const texts = blocks.map((lines) => lines.filter(Boolean).join("\n"));
  return texts.filter(Boolean).join("\n\n");
}

function shellWord(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** JSON's strings and numbers are Python's too. */
function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const given = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${given.map((pair) => pair.map(literal).join(": ")).join(", ")}}`;
}

/** As it was typed, where a raw string can hold that. */
function textLiteral(text) {
  return /'''|['\\]$|[\0-\b\v-\x1f]/.test(text) ? literal(text) : `r'''${text}'''`;
}
