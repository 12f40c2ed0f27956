"""One process of `accelerate launch`. It runs each `norn` command line of a JSON list."""

import json
import os
import signal
import sys

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

from norn.scripts.cli import app
from norn.scripts.train.run import _Checkpoints

SHARDS = os.environ.get("ACCELERATE_USE_FSDP") == "true"
set_up, end_step = AcceleratorState.__init__, _Checkpoints.on_step_end


def set_up_as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
    """accelerate leaves FSDP off on a CPU, though torch's runs there."""
    set_up(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)
        PartialState._shared_state["distributed_type"] = DistributedType.FSDP


def end_step_or_die(self, args, state, control, model, **kwargs):
    assert any(isinstance(weight, DTensor) for weight in model.parameters()) == SHARDS
    if args.process_index == 1 and str(state.global_step) == os.environ.get("DIE_AT_STEP"):
        os.kill(os.getpid(), signal.SIGKILL)
    end_step(self, args, state, control, model, **kwargs)


AcceleratorState.__init__, _Checkpoints.on_step_end = set_up_as_on_gpus, end_step_or_die
for line in json.loads(sys.argv[1]):
    app(line, standalone_mode=False)
