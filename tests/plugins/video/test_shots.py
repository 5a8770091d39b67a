"""Rollouts with cuts, as LongLive makes them, against one uncached pass under a mask that is written out by hand."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from harness.commands import planning
from harness.testing import run_ranks
from harness_plugins.video.rollout.causal import causal_blocks
from harness_plugins.video.rollout.prompts import split_shots
from harness_plugins.video.rollout.sampler import Rollout, Sampler
from harness_plugins.video.wan.attention import Attention
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.rotary import rotate
from tests.plugins.video import tiny
from tests.plugins.video.references import attend
from tests.plugins.video.test_sampler import NEGATIVE, given, noise, text

# Blocks have two frames, and the window two blocks. The first sample is cut before blocks 2 and 6, the second never.
CUTS = [[2, 6], []]
SHOTS = [[0, 0, 1, 1, 1, 1, 2, 2, 2, 2], [0] * 10]
# For each block, the earlier frames that it sees, as digits in base 20.
UNCUT = ["", "01", "0123", "012345", "014567", "016789", "0189ab", "01abcd", "01cdef", "01efgh"]
SEEN = {
    0: UNCUT,
    1: ["", "01", "0123", "012345", "014567", "014789", "0149ab", "01abcd", "01cdef", "01cfgh"],
    2: ["", "01", "0123", "012345", "014567", "014589", "0145ab", "01abcd", "01cdef", "01cdgh"],
}


class Listed(Attention):
    """Teacher forcing, in which each block sees itself and the context of the frames that `seen` lists for it."""

    def __init__(self, seen, shots, offset, closes_gaps):
        super().__init__()
        self.seen, self.shots, self.offset, self.closes_gaps = seen, shots, offset, closes_gaps

    def attend(self, layer, rotary, query, key, value):
        index, tokens, outputs = torch.arange(query.shape[1]), query.shape[2], []
        frame, is_context = index // 4 * 2 + index % 2, index % 4 < 2
        for copy in range(len(index) // 2):
            listed = torch.tensor([int(digit, 20) for digit in self.seen[copy // 2]], dtype=torch.int64)
            sees = (index // 2 == copy) | (is_context & torch.isin(frame, listed))
            places = sees.cumsum(0) if self.closes_gaps else frame
            turns = rotary.at(range(100))[places + self.offset * torch.tensor(self.shots)[frame // 2]]
            output = attend(rotate(query, turns), rotate(key, turns), value, sees.repeat_interleave(tokens)[None])
            outputs.append(output[:, 2 * copy : 2 * copy + 2])
        return torch.cat(outputs, dim=1)


@torch.no_grad()
def roll_out(settings, peers=None):
    negative = None if settings.guidance == 1 else NEGATIVE
    rollout = Sampler(tiny.transformer(), settings, 2, 3.0, peers).blocks(given(0), noise, text, negative, CUTS)
    return list(itertools.islice(rollout, 10))


@pytest.mark.compat
@pytest.mark.parametrize(
    ("positions", "shot_sinks", "offset", "guidance"),
    [("absolute", 2, 8, 1), ("absolute", 0, 0, 1), ("absolute", 1, 3, 3), ("relative", 2, 0, 1), ("relative", 1, 3, 1)],
)
@torch.no_grad()
def test_a_rollout_with_cuts_equals_one_pass_under_a_dense_mask(positions, shot_sinks, offset, guidance):
    """One Euler step from pure noise gives noise minus velocity, so one teacher-forced pass checks every block."""
    own = {"sink_positions": positions, "shot_sinks": shot_sinks, "shot_offset": offset, "guidance": guidance}
    blocks, model = roll_out(Rollout(window=2, sinks=2, steps=1, **own)), tiny.transformer()
    frames = torch.cat([part for index, block in enumerate(blocks) for part in (block, noise(index))], dim=2)
    timesteps = torch.tensor([0.0, 0.0, 1000.0, 1000.0]).repeat(1, 10)
    captions = torch.stack([text(index) for index in range(10)], dim=1)
    for sample, seen in enumerate([SEEN[shot_sinks], UNCUT]):
        attention, one = Listed(seen, SHOTS[sample], offset, positions == "relative"), slice(sample, sample + 1)
        positive = model(frames[one], timesteps, captions[one], attention)
        negative = positive if guidance == 1 else model(frames[one], timesteps, NEGATIVE[one, None], attention)
        predicted = (frames[one] - negative - guidance * (positive - negative)).split(2, dim=2)[1::2]
        torch.testing.assert_close([block[one] for block in blocks], list(predicted), atol=1e-5, rtol=0)


CUT = Rollout(window=2, sinks=1, shot_sinks=2, shot_offset=2.5, steps=1)


def roll_out_with_peers(context):
    return roll_out(CUT, context.groups["sp"])


@pytest.mark.ranks
def test_sequence_peers_cut_where_one_process_does():
    torch.testing.assert_close(run_ranks(roll_out_with_peers, 2, plugins={"mesh": {"sp": 2}}), [roll_out(CUT)] * 2)


@pytest.mark.compat
def test_the_shipped_settings_take_longlives_noise_levels():
    """The figures are what LongLive's scheduler gives for 4 steps and a shift of 5."""
    module = planning.read("longlive", ()).stages[0].model.build()
    scheduler = module.rollout.new_scheduler(module.flow.shift, torch.device("cpu"))
    assert scheduler.timesteps.tolist() == [999, 937, 833, 624]
    assert scheduler.sigmas.tolist() == pytest.approx([0.9997998, 0.9372655, 0.8330554, 0.6246873, 0], abs=2e-7)


def captions_of_blocks(captions, shot, prefix, data_prefix=""):
    """What each of seven blocks of two latent frames is told, and where the sampler is told to cut."""
    told = []

    def texts(chosen):
        told.extend(chosen)
        return torch.zeros(1, 1, 8)

    clips = Clips(given(0)[:1], None, shot[None, ::4], [captions], texts, data_prefix)
    start = SimpleNamespace(
        clips=clips, noise=lambda block, _: noise(block)[:1], negative=None, peers=None, on_step=int
    )
    blocks = causal_blocks(lambda latents, *_: latents, Rollout(steps=1, cut_prefix=prefix), 2, 1.0, start)
    list(itertools.islice(blocks, 7))
    return told, clips.cuts(2)[0]


def test_a_cut_moves_to_the_nearest_block_boundary_and_marks_one_block():
    shots = split_shots("a [7 frames] | b [26 frames] | lost [2 frames] | b [4 frames] | c", 81)
    assert captions_of_blocks(*shots, "Cut. ") == (["a", "Cut. b", "b", "b", "Cut. b", "Cut. c", "c"], [1, 4, 5])


@pytest.mark.parametrize(("prefix", "marked"), [("", "Now b"), ("Now ", "Now b"), ("Cut. ", "Cut. b")])
def test_the_end_of_a_clips_own_prefix_is_no_cut(prefix, marked):
    shot = torch.tensor([0] * 13 + [1] * 8 + [2] * 8)
    assert captions_of_blocks(["a", "Now b", "b"], shot, prefix, "Now ") == (["a", "a", marked, *"bbbb"], [2])
