"""ONNX files and the web page. `lookthem.export` is the function, hence this name."""
