import gc
import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Compiling makes millions of objects, and frequent collections would take a tenth of the run.
gc.set_threshold(100_000)
