"""Score a CSV file as a script usually does: `pandas_script.py MODEL IN OUT`."""

import sys

import numpy as np
import onnxruntime as ort
import pandas as pd

if __name__ == "__main__":
    model, source, target = sys.argv[1:]
    table = pd.read_csv(source)
    rows = table.drop(columns="id").to_numpy(np.float32)
    labels, scores = ort.InferenceSession(model).run(None, {"x": rows})
    columns = {f"probabilities.{at}": column for at, column in enumerate(scores.T)}
    pd.DataFrame({"id": table["id"], "label": labels, **columns}).to_csv(target, index=False)
