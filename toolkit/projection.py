"""What speed to expect of a board. This is arithmetic, not measurement."""

from engine.config import EngineConfig
from engine.errors import RequestError
from engine.memory.parts import Footprint
from engine.specs.model import ModelSpec
from toolkit.budget import multiprocessors
from toolkit.target import Target

BANDWIDTH_USED = 0.75
"""The best published engines reach 70 to 88% of a Jetson's bandwidth."""
BYTES_PER_SM_CLOCK = 16
SECONDS_PER_LAYER = 15e-6
"""About five launches."""

OPERATIONS_PER_SM_CLOCK = 2048
"""Of an Orin's tensor cores, in 16 bits."""
TENSOR_RATE_USED = 0.47
TENSOR_RATE_USED_IN_INT8 = 0.57
"""Both are of the 16-bit rate, and a little below what Orin's code reaches on 8 SMs of an H200."""
READING_SECONDS = 0.035
"""To decode and resize the JPEG. A server's core took half as long; an Orin's is assumed to be slower."""


def decode_tokens_per_second(target: Target, spec: ModelSpec, config: EngineConfig, sizes: Footprint) -> float | None:
    """For one request. In a low power mode the SMs run out before the memory does."""
    gpu = target.machine.gpu
    gbps = target.board.bandwidth_gbps if target.board else gpu.bandwidth_gbps if gpu else None
    if not gbps or config.device == "cpu" or not spec.generates or config.tp_size > 1:
        return None
    rate = BANDWIDTH_USED * gbps * 1e9
    if mhz := _present_mhz(target):
        rate = min(rate, multiprocessors(target) * mhz * 1e6 * BYTES_PER_SM_CLOCK)
    return 1 / (sizes.read_per_token / rate + spec.depth * SECONDS_PER_LAYER)


def picture_ms(target: Target, spec: ModelSpec, config: EngineConfig, sizes: Footprint) -> float | None:
    """From a new 720p JPEG to the first token, for a native model on a board whose clock is known."""
    decode_rate = decode_tokens_per_second(target, spec, config, sizes)
    if not (decode_rate and target.board and target.board.gpu_mhz and spec.vision) or spec.hosted:
        return None
    # These bring in Pillow and the layouts, which no other part of a plan needs.
    from engine.media.items import Reader
    from toolkit.bench.scene import LEAD_TOKENS, QUESTION_TOKENS, operations, snapshot

    try:
        picture = Reader(config, spec.vision).read_one(snapshot(0), "image_data")
    except RequestError:  # It does not fit the context.
        return None
    work = operations(spec, picture, LEAD_TOKENS + picture.tokens + QUESTION_TOKENS)
    peak = multiprocessors(target) * (_present_mhz(target) or target.board.gpu_mhz) * 1e6 * OPERATIONS_PER_SM_CLOCK
    in_int8 = config.quantization != "none" and not config.disable_int8_arithmetic
    rate = peak * (TENSOR_RATE_USED_IN_INT8 if in_int8 else TENSOR_RATE_USED)
    return 1000 * (READING_SECONDS + work / rate + 1 / decode_rate)


def _present_mhz(target: Target) -> int | None:
    """The most that the power mode allows, if this machine is the board."""
    return target.machine.gpu_max_mhz if target.on_board else None
