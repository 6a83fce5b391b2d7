"""The sampler and the request state without a model. A test gives each step's logits."""

import numpy as np
import torch

from runner_core.block_table import BlockTable
from runner_core.sampling.options import SamplerSettings
from runner_core.sampling.sampler import Sampler
from runner_core.schedule import NewRequest, Progress, Schedule
from runner_core.state import RequestState
from runner_strategies import Drafts, EngineTraits, ModelOutput, ModelTraits, Speculation


class Steps:
    def __init__(self, backend, vocab_size, requests, drafts=0, *, overlapped=False, **settings):
        self.engine = EngineTraits(
            model=ModelTraits(name="", architecture="", dtype=torch.bfloat16, vocab_size=vocab_size, hidden_size=1),
            max_requests=requests,
            max_tokens=8192,
            max_model_len=128,
            block_size=128,
            speculation=Speculation(method="", tokens=drafts) if drafts else None,
        )
        self.state = RequestState(self.engine, backend, overlapped=overlapped)
        self.state.tables = [BlockTable(128, len(self.state.tokens))]
        self.sampler = Sampler(self.state, torch.Tensor.float, vocab_size, SamplerSettings(**settings))

    def add(self, name, prompt, options):
        """The request has only its last token to compute."""
        request = NewRequest(name, prompt, len(prompt), len(prompt) - 1, [[1]], options)
        self.sampler.add(self.state.add(request), request)

    def schedule(self, computed, drafts=None):
        """Returns the batch of the requests in `computed`, which has the scheduler's position for each."""
        names = list(computed)
        for index in self.state.update(Progress(names, list(computed.values()), [None] * len(names))):
            self.sampler.rewind(self.state.rows[names[index]], computed[names[index]])
        room = {name: len(tokens) for name, tokens in (drafts or {}).items()}
        if room:
            padded = np.array([[*tokens, *[0] * (self.engine.max_drafts - len(tokens))] for tokens in drafts.values()])
            rows = np.array([self.state.rows[name] for name in room])
            self.state.store_drafts(rows, Drafts(self.state.backend.upload(padded), np.array(list(room.values()))))
        return self.state.batch(Schedule(tokens={name: 1 + room.get(name, 0) for name in names}, draft_room=room))

    def sample(self, batch, logits, grammar=None):
        """What `Runner.sample` does before it drafts."""
        result = self.sampler.sample(batch, ModelOutput(logits, logits), grammar)
        self.state.advance(batch, result.rejected)
        return result
