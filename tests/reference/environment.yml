# The Python implementations that compare.py checks the C++ models against.
name: blockgraph-reference
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.13.0=cpu_mkl*
  - torchvision=0.28.0=cpu*
  - transformers=5.17.0
  - timm=1.0.27
  - safetensors=0.8.0
  - huggingface_hub=1.32.0
  - pip
  - pip:
      - onnxruntime==1.30.0
