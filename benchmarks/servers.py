"""python -m benchmarks.servers {litserve,mosec} [the server's own arguments]

T1's model behind an HTTP server, with raw bytes each way and one worker.
"""

import sys

import numpy as np

from . import subjects


def _infer(run, body):
    return run({"x": np.frombuffer(body, np.float32).reshape(1, -1)}).tobytes()


if sys.argv[1] == "litserve":
    import litserve
    from fastapi import Response

    class Api(litserve.LitAPI):
        def setup(self, device):
            self.run = subjects.tiny("onnxruntime").raw(1)

        def decode_request(self, request):
            return bytes.fromhex(request["x"])  # It takes only JSON and forms.

        def predict(self, body):
            return _infer(self.run, body)

        def encode_response(self, output):
            return Response(output)

    def serve():
        server = litserve.LitServer(Api(), accelerator="cpu", fast_queue=sys.argv[-1] == "fast")
        server.run("127.0.0.1", int(sys.argv[2]), log_level="error", generate_client_file=False)

else:
    import mosec

    class Worker(mosec.Worker):
        def __init__(self):
            self.run = subjects.tiny("onnxruntime").raw(1)

        def deserialize(self, data):
            return data

        serialize = deserialize

        def forward(self, body):
            return _infer(self.run, body)

    def serve():
        server = mosec.Server()
        server.append_worker(Worker)
        server.run()


if __name__ == "__main__":
    serve()
