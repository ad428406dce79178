# Libraries only: the code runs from the launched checkout, because MLflow caches this environment.
# torch comes from pip, whose Linux build can use CUDA. A test holds these pins to constraints.txt.
name: digitlab
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - anyascii==0.3.3
      - click==8.5.1
      - cloudpickle==3.1.3
      - filelock==4.7.0
      - gitpython==3.2.1
      - huggingface-hub==2.10.0
      - joblib==1.6.0
      - matplotlib==3.11.2
      - mlflow==3.19.0
      - mlxtend==0.23.4
      - numpy==2.6.0
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - onnxscript==0.7.2
      - optuna==5.1.0
      - pandas==3.1.2
      - pillow==13.1.0
      - platformdirs==4.16.0
      - psutil==7.2.2
      - pyarrow==26.0.1
      - pyyaml==6.0.5
      - rich==15.0.0
      - safetensors==0.8.0
      - scikit-learn==1.10.0
      - scipy==1.18.1
      - threadpoolctl==3.8.0
      - timm==1.1.0
      - torch==2.16.0
      - torchvision==0.29.2
      # The extras that jobs use, which `mlflow run` has no way to select.
      - psycopg[binary]==3.3.11
      - ray==2.61.0
