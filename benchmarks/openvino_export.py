"""`optimum-cli`, but it exports experts as grouped products. It runs in OpenVINO's environment.

By default, optimum-intel exports Granite so that every token passes through all 32 experts, and OpenVINO then widens
their quantised weights to 16 bits. Its exporter has grouped products for other models, and Granite can use them too.
They decode faster, and the default prefills faster, so the benchmark tries both.
"""

from optimum.commands.optimum_cli import main
from optimum.exporters.openvino import model_patcher

if __name__ == "__main__":
    model_patcher.register_ov_batched_mm = model_patcher.register_ov_grouped_mm
    main()
