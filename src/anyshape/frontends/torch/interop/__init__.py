"""How compiled code fits into PyTorch: modules, devices, Dynamo and other libraries' tensors."""
