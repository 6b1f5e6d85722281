"""Small ONNX models, written in the format's own text."""

import onnx.parser

import tracejit


def parsed(graph, opset=20, functions=""):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {graph} {functions}')


def imported(graph, **options):
    return tracejit.from_onnx(parsed(graph, **options), strict=True)
