// Try a text model with sentences: for their similarity, their ranking or their labels.

import { jsonOf } from "./api.js";
import { checkbox, el, field, fill, onChange, option } from "./dom.js";
import { formatCount } from "./format.js";
import { insist } from "./problem.js";
import { similarityMap } from "./similarity.js";
import { labelledTexts, ranking } from "./text-results.js";
import { workbench } from "./workbench.js";

const QUERY = "Who is making music?";
const TEXTS = ["A man plays a guitar.", "Someone is playing an instrument.", "Rates rose in May."];
const VIEWS = {
  embed: ({ inputs }, vectors) => similarityMap(inputs, vectors),
  rerank: ({ texts }, results) => ranking(texts, results),
  classify: ({ inputs }, { results }, labels) => labelledTexts(inputs, results, labels),
};

export function textPanel(id) {
  const texts = el("textarea", { class: "prose" }, TEXTS.join("\n"));
  const query = el("input", { value: QUERY });
  const second = el("input");
  const prompt = el("select");
  const truncate = el("input");
  const limit = el("span");
  const only = {
    rerank: field("Query", query),
    classify: field("A second text for each, if the model takes pairs", second),
    embed: field("Prompt", prompt),
  };
  let model, task;

  function request() {
    const lines = texts.value.split("\n").filter((line) => line.trim());
    insist(lines.length, "there is no text", "write one on each line");
    insist(task !== "rerank" || query.value.trim(), "there is no query");
    const bodies = {
      embed: { inputs: lines, prompt_name: prompt.value || undefined },
      rerank: { query: query.value, texts: lines },
      classify: { inputs: second.value.trim() ? lines.map((line) => [line, second.value]) : lines },
    };
    return { route: task, json: { ...bodies[task], truncate: truncate.checked }, task };
  }

  async function show(reply) {
    const labels = reply.version === model.version ? model.text?.labels : null;
    return VIEWS[reply.sent.task](reply.sent.json, await jsonOf(reply), labels);
  }

  const follow = onChange((latest, { prompts, max_tokens, truncate: isUsual }) => {
    task = latest;
    const [names, chosen] = [Object.keys(prompts ?? {}), prompt.value];
    fill(
      prompt,
      option("", "The model's default"),
      names.map((name) => option(name)),
    );
    if (names.includes(chosen)) prompt.value = chosen;
    for (const [own, node] of Object.entries(only)) node.hidden = own !== task;
    only.embed.hidden ||= !names.length;
    truncate.defaultChecked = isUsual ?? task === "rerank";
    fill(limit, `Cut what is longer than ${formatCount(max_tokens)} tokens`);
  });

  const bench = workbench({
    id,
    fields: [
      only.rerank,
      field("Texts, one on each line", texts),
      only.classify,
      only.embed,
      checkbox(limit, truncate),
    ],
    request,
    show,
  });

  function update(latest) {
    model = latest;
    follow(model.task, model.text);
    bench.update(model);
  }

  return { node: bench.node, update };
}
