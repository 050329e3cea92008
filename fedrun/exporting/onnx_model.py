"""Convert a run's preparation and model to one ONNX graph, and check it against PyTorch."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from torch import Tensor, nn

from fedrun.contracts.task import Task, named_outputs
from fedrun.data.prepare.table import TableScaling
from fedrun.engine.machine import process
from fedrun.engine.network.outputs import Call
from fedrun.errors import UsageError
from fedrun.exporting.array_inputs import ArrayInputs, ItemInputs
from fedrun.exporting.raw_inputs import Preparing, RawInput
from fedrun.exporting.table_inputs import TableInputs
from fedrun.models.kernels import winograd
from fedrun.runs.stored_run import StoredRun

_INNER = "fedrun/"  # It begins every name inside the graph, so that a column may have any name.
_TEXT_DOMAIN = "ai.onnx.ml"
_OTHERWISE = "--format safetensors saves the weights of any model."


class _Whole(nn.Module):
    def __init__(
        self, preparing: Preparing, model: nn.Module, call: Call, task: Task | None
    ) -> None:
        super().__init__()
        self.preparing, self.model, self._call = preparing, model, call
        self._finish = task.exported_outputs if task else named_outputs

    def outputs(self, *raw: Tensor) -> dict[str, Tensor]:
        args, kwargs = self._call.arguments(self.preparing(*raw))
        return self._finish(self.model(*args, **kwargs))

    def forward(self, raw: list[Tensor]) -> list[Tensor]:
        return list(self.outputs(*raw).values())


def convert(trained: StoredRun, client: str | None, best: bool) -> onnx.ModelProto:
    model = trained.model(client, best).float()  # Runtimes lack most layers in float64.
    with process.restore_global_state(), winograd.switched_off(), torch.no_grad():
        torch.manual_seed(0)
        preparing = _choose_inputs(trained, client)
        inputs, call = preparing.inputs, Call(**trained.record["call"])
        whole = _Whole(preparing, model, call, _choose_task(trained)).eval()
        names = list(whole.outputs(*(raw.example.clone() for raw in inputs)))
        graph = _export(whole, inputs, names)
        _check(graph, whole, inputs)
    _name_inputs_and_outputs(graph, inputs, names)
    if labels := trained.preparation.labels:
        helper.set_model_props(graph, {"labels": json.dumps(labels, ensure_ascii=False)})
    return graph


def describe(model: onnx.ModelProto) -> list[str]:
    lines = []
    for role, values in {"input": model.graph.input, "output": model.graph.output}.items():
        for value in values:
            tensor = value.type.tensor_type
            kind = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace(
                "object", "string"
            )
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
            lines.append(f"{role:<11}{value.name}: {kind}[{shape}]  {value.doc_string}".rstrip())
    return lines + [f"{entry.key:<11}{entry.value[:200]}" for entry in model.metadata_props]


def _choose_task(trained: StoredRun) -> Task | None:
    task = trained.predicting_task()
    is_inherited = task and task.exported_outputs.__module__.startswith("fedrun.")
    if trained.record["predicts_as"] == "custom" and is_inherited:
        raise UsageError(
            f"{type(task).__name__} has its own predict, which the export would not follow. Give "
            "it a method exported_outputs(self, outputs) that returns the same tensors by name."
        )
    return task


def _choose_inputs(trained: StoredRun, client: str | None) -> Preparing:
    preparation, config = trained.preparation, trained.settings.data
    if preparation.reads_texts:
        raise UsageError(f"ONNX cannot hold the way in which this run reads texts. {_OTHERWISE}")
    if form := preparation.file_format.item_inputs:
        return ItemInputs(form)
    if scaling := preparation.find(TableScaling):
        return TableInputs(scaling, preparation, config, trained.site_of(client))
    return ArrayInputs(preparation, config.image_size, trained.takes_ids)


def _export(whole: _Whole, inputs: list[RawInput], output_names: list[str]) -> onnx.ModelProto:
    free = [dict.fromkeys(range(len(raw.free_axes)), torch.export.Dim.DYNAMIC) for raw in inputs]
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # The exporter logs much that only its developers can act on.
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                whole,
                ([raw.example.clone() for raw in inputs],),
                input_names=[f"input_{number}" for number in range(len(inputs))],
                output_names=[f"output_{number}" for number in range(len(output_names))],
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UsageError(
            f"PyTorch cannot convert this model to ONNX: {cause} {_OTHERWISE}"
        ) from None
    finally:
        logging.disable(level)
    model = program.model_proto
    for node in [model.graph, *model.graph.node, *model.graph.value_info]:
        del node.metadata_props[:]  # They hold paths of this machine, and lines of the user's code.
    return model


def _check(model: onnx.ModelProto, whole: _Whole, inputs: list[RawInput]) -> None:
    """Compare the graph with PyTorch on other numbers of rows than it was converted with."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for rows in ([0], [1, 2], [0, 1, 2, 3, 4, 0, 1]):
        tensors = [raw.example[rows] for raw in inputs]
        fed = {f"input_{number}": tensor.numpy() for number, tensor in enumerate(tensors)}
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            found = session.run(None, fed)
        except Exception as error:  # ONNX Runtime's errors have no common class.
            raise UsageError(f"ONNX Runtime cannot run this model: {error}. {_OTHERWISE}") from None
        # A model may squeeze a single row's axis, so PyTorch gets each row twice.
        expected = whole([torch.cat([tensor, tensor]) for tensor in tensors])
        for actual, twice in zip(found, expected, strict=True):
            wanted = twice[: len(rows)].numpy()
            tolerance = 2e-3 * np.abs(wanted).max()
            if actual.shape != wanted.shape or not np.allclose(actual, wanted, 0, tolerance):
                raise UsageError(
                    f"As ONNX, the model gives other outputs for {len(rows)} rows than in PyTorch. "
                    f"It may draw random numbers, or depend on the batch's size. {_OTHERWISE}"
                )


def _name_inputs_and_outputs(
    model: onnx.ModelProto, inputs: list[RawInput], names: list[str]
) -> None:
    """Give the graph's ends their public names, and turn texts into numbers at its start."""
    graph = onnx.compose.add_prefix(model, _INNER, inplace=True).graph
    for value, raw in zip(graph.input, inputs, strict=True):
        node = helper.make_node("Identity", [raw.name], [value.name])
        if raw.numbers is not None:
            mapping = {"keys_strings": [*raw.numbers], "values_int64s": [*raw.numbers.values()]}
            node = helper.make_node(
                "LabelEncoder", [raw.name], [value.name], None, None, _TEXT_DOMAIN
            )
            node.attribute.extend(helper.make_attribute(*item) for item in mapping.items())
            value.type.tensor_type.elem_type = onnx.TensorProto.STRING
        graph.node.insert(0, node)
        value.name, value.doc_string = raw.name, raw.meaning
        for axis, name in zip(value.type.tensor_type.shape.dim, raw.free_axes, strict=False):
            axis.dim_param = name
    if any(raw.numbers is not None for raw in inputs):
        model.opset_import.append(helper.make_opsetid(_TEXT_DOMAIN, 2))
    for value, name in zip(graph.output, names, strict=True):
        while name in [raw.name for raw in inputs]:
            name += "_"
        graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, "batch"
    for value in [*graph.input, *graph.output]:
        del value.metadata_props[:]
