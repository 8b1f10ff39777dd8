"""scikit-learn models, exported as users export them."""

from functools import cache

import numpy as np
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support.graphs import floats

ROWS = floats(30, 4)
_CLASSES = np.array(["ash", "elm", "oak"])[ROWS[:, :3].argmax(axis=1)]


def _export(estimator, rows=None):
    types = [("x", FloatTensorType([rows, 4]))]
    return to_onnx(estimator.fit(ROWS, _CLASSES), initial_types=types).SerializeToString()


@cache
def forest(rows=None):
    return _export(RandomForestClassifier(5, random_state=0), rows)


@cache
def scaled_network():
    network = MLPClassifier((8,), solver="lbfgs", tol=0.1, random_state=0)
    return _export(make_pipeline(StandardScaler(), network))


@cache
def text_classifier():
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    pipeline.fit(["good fine", "bad poor"], [1, 0])
    return to_onnx(pipeline, initial_types=[("x", StringTensorType([None, 1]))]).SerializeToString()
