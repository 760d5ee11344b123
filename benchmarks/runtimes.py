"""The runtimes that people pick for inference on a CPU. Each needs the extra of its name.

Both get the same ONNX model, torch's number of threads, and float32. Their telemetry is turned off.
"""

import os
import sys

import torch


def onnx_runtime(fn):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def load(model):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))

    return _exported(fn, load)


def openvino(fn):
    sys.modules["openvino_telemetry"] = None  # which it then does without
    from openvino import Core

    def load(model):
        # By default it would compute in bfloat16 wherever the processor can.
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
        }
        core = Core()
        return core.compile_model(core.read_model(model), "CPU", settings)

    return _exported(fn, load)


def _exported(fn, load):
    """`load` makes a function of arrays from the bytes of a model, in the first call."""
    module, loaded = torch.nn.Module().eval(), []
    module.forward = fn

    def call(*args):
        if not loaded:
            model = torch.onnx.export(module, args, dynamo=True, verbose=False).model_proto
            loaded.append(load(model.SerializeToString()))
        return torch.from_numpy(loaded[0]([x.numpy() for x in args])[0])

    return call
