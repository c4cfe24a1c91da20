"""Eager time of each stage of SeamlessM4T (v1, v2) and Whisper, as transformers runs them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import transformers
from harness import GPU, Row, Step, run, wall_time
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

COLUMNS = """model gpu precision stage batch audio_s input_len output_len cached_len cross_len
params time_ms kernel_time_ms kernels"""
STEPS = 15
PROMPT, MEDIAN_CACHED = 22, 32  # the cache grows by three warm-up steps and half the timed ones
TOKENS_PER_S, FRAMES_PER_S = 3.2, 50
CHARS_PER_TOKEN, UNITS_PER_CHAR = 4, 4
WHISPER = {
    "vocab_size": 51866,
    "num_mel_bins": 128,
    "d_model": 1280,
    "encoder_layers": 32,
    "decoder_layers": 32,
    "encoder_attention_heads": 20,
    "decoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_ffn_dim": 5120,
}


class Stage(NamedTuple):
    row: Row
    step: Step


def stage(name: str, step: Step, *modules: nn.Module, **lengths: int) -> Stage:
    params = sum(weight.numel() for weight in nn.ModuleList(modules).parameters())
    return Stage({"stage": name, "params": params, **lengths}, step)


def ids(*size: int) -> Tensor:
    return torch.randint(4, 30, size, device="cuda")


def fix_durations(predictor: nn.Module, duration: int) -> None:
    """Run the predictor but replace its answer, which random weights make meaningless."""
    predictor.register_forward_hook(lambda _, __, out: torch.full_like(out, math.log1p(duration)))


def decoder_stage(name: str, decoder: nn.Module, head: nn.Module, memory: Tensor) -> Stage:
    batch, cross_len, _ = memory.shape
    cache = transformers.EncoderDecoderCache(
        transformers.DynamicCache(), transformers.DynamicCache()
    )
    decode = partial(decoder, encoder_hidden_states=memory, past_key_values=cache, use_cache=True)
    decode(input_ids=ids(batch, PROMPT))
    token = ids(batch, 1)

    def step() -> Tensor:
        return head(decode(input_ids=token)[0]).argmax(-1)

    lengths = {"input_len": 1, "output_len": 1, "cached_len": MEDIAN_CACHED, "cross_len": cross_len}
    return stage(name, step, decoder, head, **lengths)


def seamless_stages(model: nn.Module, batch: int, audio_s: int) -> Iterator[Stage]:
    like = {"device": "cuda", "dtype": model.dtype}
    frames, tokens = audio_s * FRAMES_PER_S, round(audio_s * TOKENS_PER_S)
    units = tokens * CHARS_PER_TOKEN * UNITS_PER_CHAR

    step = partial(model.speech_encoder, torch.randn(batch, frames, 160, **like))
    memory = step()[0]
    lengths = {"input_len": frames, "output_len": memory.shape[1]}
    yield stage("speech_encoder", step, model.speech_encoder, **lengths)
    step = partial(model.text_encoder, ids(batch, tokens))
    yield stage("text_encoder", step, model.text_encoder, input_len=tokens, output_len=tokens)
    yield decoder_stage("decoder_step", model.text_decoder, model.lm_head, memory)

    t2u, text = model.t2u_model, torch.randn(batch, tokens, model.config.hidden_size, **like)
    step = partial(t2u.model.encoder, inputs_embeds=text)
    yield stage("t2u_encoder", step, t2u.model.encoder, input_len=tokens, output_len=tokens)
    if isinstance(model, transformers.SeamlessM4Tv2Model):
        chars = ids(batch, tokens * CHARS_PER_TOKEN)
        counts = torch.full((batch, tokens), CHARS_PER_TOKEN, device="cuda")
        step = partial(t2u, inputs_embeds=text, char_input_ids=chars, char_count_per_id=counts)
        yield stage("text_to_unit", step, t2u, input_len=tokens, output_len=step()[0].shape[1])
    else:
        yield decoder_stage("t2u_decoder_step", t2u.model.decoder, t2u.lm_head, text)

    step = partial(model.vocoder, ids(batch, units), ids(batch, 1), ids(batch, 1))
    yield stage("vocoder", step, model.vocoder, input_len=units, output_len=step()[0].shape[-1])


def whisper_stages(model: nn.Module, batch: int) -> Iterator[Stage]:
    encoder = model.model.encoder
    step = partial(encoder, torch.randn(batch, 128, 3000, device="cuda", dtype=model.dtype))
    yield stage("speech_encoder", step, encoder, input_len=3000, output_len=1500)
    yield decoder_stage("decoder_step", model.model.decoder, model.proj_out, step()[0])


def all_stages() -> Iterator[Stage]:
    with torch.device("cuda"):
        v2 = transformers.SeamlessM4Tv2Model(transformers.SeamlessM4Tv2Config())
        v1 = transformers.SeamlessM4TModel(transformers.SeamlessM4TConfig())
        whisper = transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(**WHISPER)
        )
    fix_durations(v2.t2u_model.model.decoder.duration_predictor, UNITS_PER_CHAR)
    whisper.half().eval()
    for name, model in (("seamless-m4t-v2-large", v2), ("seamless-m4t-large", v1)):
        model.bfloat16().eval()
        fix_durations(model.vocoder.dur_predictor, 1)
        for batch, audio_s in ((1, 10), (1, 30), (8, 10), (8, 30)):
            labels = {"model": name, "precision": "bf16", "batch": batch, "audio_s": audio_s}
            for row, step in seamless_stages(model, batch, audio_s):
                yield Stage(labels | row, step)
    for batch in (1, 8):
        labels = {"model": "whisper-large-v3", "precision": "fp16", "batch": batch, "audio_s": 30}
        for row, step in whisper_stages(whisper, batch):
            yield Stage(labels | row, step)


def kernel_totals(step: Step) -> Row:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type.name == "CUDA"]
    return {"kernels": len(events), "kernel_time_ms": sum(e.device_time for e in events) / 1e3}


def measure(_: str) -> Iterator[Row]:
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(backends):
        stages = list(all_stages())
        # Time everything first: once started, the profiler can slow later launches.
        times = [wall_time(step, STEPS, min_seconds=0) for _, step in stages]
        for (row, step), seconds in zip(stages, times, strict=True):
            yield row | {"gpu": GPU, "time_ms": seconds * 1e3} | kernel_totals(step)


if __name__ == "__main__":
    run("speech", COLUMNS, ["all models"], measure)
