"""Layouts per CPU-second of llm-analysis. speed.py runs this in an environment of its own."""

import logging
import time
from itertools import cycle, product

from llm_analysis import config
from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis

GPUS = 1024
LAYOUTS = 1500


def main() -> None:
    logging.disable()  # it formats and logs every result
    model = config.get_model_config_by_name("megatron-lm-175b")
    gpu = config.get_gpu_config_by_name("a100-sxm-80gb")
    dtype = config.get_dtype_config_by_name("w16a16e16")
    layouts = cycle(product((4, 8), (16, 32), (1, 2)))  # all fit, or it would stop early
    times_s = []
    for _ in range(3):
        start_s = time.process_time()
        for _, (tp, pp, micro_batch) in zip(range(LAYOUTS), layouts, strict=False):
            degrees = config.ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=GPUS // (tp * pp))
            LLMAnalysis(model, gpu, dtype, degrees).training(
                batch_size_per_gpu=micro_batch,
                global_batch_size=1536,
                seq_len=2048,
                activation_recomputation=ActivationRecomputation.FULL,
                ds_zero=DSZeRO.STAGE_1,
            )
        times_s.append(time.process_time() - start_s)
    print(LAYOUTS / min(times_s))


if __name__ == "__main__":
    main()
