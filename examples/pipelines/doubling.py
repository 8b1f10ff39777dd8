def handle(request):
    x = [request.json]
    while x[0][0] < 10:
        x = request.models["add"].run({"x1": x, "x2": x})["y"]
        yield x[0]
