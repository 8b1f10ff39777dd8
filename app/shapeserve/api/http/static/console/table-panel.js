// Try a model with a CSV file, for a scored table to download.

import { writeCsv } from "./csv.js";
import { onChange } from "./dom.js";
import { insist } from "./problem.js";
import { queryEditor, requestEditor } from "./request-editor.js";
import { joinScores, scoredTable } from "./scored-table.js";
import { workbench } from "./workbench.js";

const BINARY = /\.(parquet|arrow|feather)$/i;
// The options that change how a cell is read, and not where rows and cells begin.
const CELL_OPTIONS = ["decimal", "thousands", "verbatim", "outputs", "version"];

/** By its columns' names, or by position for a lone matrix. */
export function takesTables(model) {
  const [first, ...others] = model.inputs;
  const isMatrix = !first?.kind && first?.shape?.length === 2 && first.shape[1] > 0;
  return !model.text && !model.image && (columnsOf(model) !== null || (isMatrix && !others.length));
}

export function isMadeForTables(model) {
  const { inputs } = model;
  const isNamed = inputs.some(({ columns }) => columns);
  const isByColumn = inputs.length > 1 && inputs.every(({ shape }) => shape?.length === 2);
  return takesTables(model) && (isNamed || isByColumn);
}

export function tablePanel(id) {
  const editor = requestEditor({
    label: "CSV",
    placeholder: "Paste rows here, or choose a file",
    accept: ".csv,.tsv,.txt,.parquet,.arrow,.feather",
  });
  const options = queryEditor("Options, if the server asks for one", "decimal=comma");
  let header = "";

  function request() {
    const [body, query] = [editor.body(), options.parameters()];
    const isFile = body instanceof File;
    const hasRows = isFile || (body.trim() && body.trim() !== header.trim());
    insist(hasRows, "the table has no rows", "write some under the header, or choose a file");
    const type = isFile && BINARY.test(body.name) ? "application/octet-stream" : "text/csv";
    return {
      route: "predict",
      query,
      body,
      headers: { "content-type": type, accept: "text/csv" },
      saveAs: `${isFile ? body.name.replace(/\.[^.]*$/, "") : id}-scored.csv`,
      mayReadOtherwise: Object.keys(query).some((key) => !CELL_OPTIONS.includes(key)),
    };
  }

  const follow = onChange((columns) => {
    const isUntouched = editor.body() === header;
    header = columns ? writeCsv([columns]) : "";
    if (isUntouched) editor.setText(header);
  });

  const bench = workbench({
    id,
    fields: [editor.node, options.node],
    controls: editor.chooseFile,
    request,
    show: scoredTable,
    keep: joinScores,
  });

  function update(model) {
    bench.update(model);
    follow(columnsOf(model));
  }

  return { node: bench.node, update };
}

/** Null unless every input is made of columns that have names. */
function columnsOf({ inputs }) {
  const isOneColumn = ({ kind, shape }) =>
    !kind && (shape?.length === 1 || (shape?.length === 2 && shape[1] === 1));
  const names = inputs.map((spec) => spec.columns ?? (isOneColumn(spec) ? [spec.name] : null));
  return names.length && !names.includes(null) ? names.flat() : null;
}
