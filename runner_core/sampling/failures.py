"""Why a single request fails. The other requests in its batch are not affected."""

from attrs import frozen

LARGEST_LOGIT = 1e36  # the lowest temperature multiplies a logit by 100, and float32 ends at 3e38


@frozen
class Failure:
    """The reason why a request must end with an error."""

    cause: str
    by_options: bool = False  # the request asked for something impossible; otherwise the model or the runner failed it
    tokens_before: int = 0  # tokens of this step that came before the failure, and are valid
    nans: int = 0  # in the logits, if they were counted


def can_draw(peak: float) -> bool:
    """Whether a row of logits can be sampled. `peak` is its largest logit, or NaN if any logit is NaN."""
    return -LARGEST_LOGIT < peak < LARGEST_LOGIT


def model_defect(peak: float) -> str:
    """Returns the message for logits that were unusable as the model gave them."""
    found = "hold NaN" if peak != peak else f"have {peak:g} as their largest"
    return f"the model's logits {found}; look for a broken weight, or an overflow in this --dtype"


def options_defect(peak: float) -> str:
    """Returns the message for logits that the request's own options made unusable."""
    if peak <= -LARGEST_LOGIT:
        return (
            "its options forbid every token; see allowed_token_ids, bad_words, logit_bias, repetition_penalty "
            "and structured_outputs"
        )
    return "repetition_penalty or logit_bias makes its logits overflow"
