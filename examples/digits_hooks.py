def preprocess(request):
    return {"x": [[16 * (mark == "#") for mark in request.text if mark in "#."]]}


def postprocess(outputs):
    [scores] = outputs["scores"]
    return {"digit": scores.argmax(), "score": scores.max()}
