"""The stock runtimes, called as their own docs show. They are the oracle."""

import importlib.util
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def interpreter(content, **options):
    package = "ai_edge_litert" if importlib.util.find_spec("ai_edge_litert") else "tflite_runtime"
    module = importlib.import_module(f"{package}.interpreter")
    built = module.Interpreter(model_content=content, **options)
    built.allocate_tensors()
    return built


def session(content, threads=1):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(content, inputs, signature=None):
    """Outputs by name, from a runtime that has run nothing else."""
    if content[4:8] != b"TFL3":
        built = session(content)
        names = [output.name for output in built.get_outputs()]
        return dict(zip(names, built.run(None, inputs), strict=True))
    built = interpreter(content)
    if built.get_signature_list():
        return built.get_signature_runner(signature)(**inputs)
    details = built.get_input_details()
    arrays = [inputs[detail["name"] or f"input_{i}"] for i, detail in enumerate(details)]
    for detail, array in zip(details, arrays, strict=True):
        built.resize_tensor_input(detail["index"], array.shape)
    built.allocate_tensors()
    for detail, array in zip(details, arrays, strict=True):
        built.set_tensor(detail["index"], array)
    built.invoke()
    return {
        detail["name"] or f"output_{i}": built.get_tensor(detail["index"])
        for i, detail in enumerate(built.get_output_details())
    }
