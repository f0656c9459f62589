"""The index finds what a search of every text would, and keeps nothing of a group that has ended."""

import tracemalloc
from random import Random

from pdray.core.scheduling.prompt import Prompt
from pdray.core.scheduling.sequence import Sequence
from pdray.core.scheduling.suffix_index import SuffixIndex


def sample_of(index, prompt, output=()):
    index.add(sequence := Sequence(arrival=0, prompt=prompt, output=list(output)))
    return sequence


def guess(index, sequence, count=4):
    index.catch_up([sequence])
    source = index.find(sequence, None)
    return source and index.continuation(sequence, source, count)


def test_the_longer_match_wins_over_the_later():
    index, prompt = SuffixIndex(1024), Prompt([1, 2, 3, 4, 5, 10, 11, 12, 13, 4, 5, 20, 21, 22, 23])
    assert guess(index, sample_of(index, prompt, [1, 2, 3, 4, 5])) == [10, 11, 12, 13]
    assert guess(index, sample_of(index, prompt, [7, 22])) is None


def test_a_match_may_begin_in_the_prompt_and_a_loop_goes_round_again():
    index = SuffixIndex(1024)
    assert guess(index, sample_of(index, Prompt([1, 2, 3, 4, 1]), [2]), 2) == [3, 4]
    assert guess(index, sample_of(index, Prompt([9]), [1, 2, 1, 2]), 5) == [1, 2, 1, 2, 1]


def test_a_long_prompt_is_indexed_over_several_steps():
    index, prompt = SuffixIndex(1 << 16), Prompt(list(range(10_000)))
    sequence = sample_of(index, prompt, [9_000, 9_001])
    assert [guess(index, sequence, 1) for _ in range(3)] == [None, None, [9_002]]


def test_so_is_the_output_of_a_sample_that_arrives_with_much_or_ends_unsearched():
    index, output = SuffixIndex(1 << 16), list(range(1, 10_000))
    moved = sample_of(index, Prompt([0]), [*output, 9_000, 9_001])
    assert [guess(index, moved, 1) for _ in range(3)] == [None, None, [9_002]]
    sibling = sample_of(index, prompt := Prompt([0]), [9_000, 9_001])
    index.remove(sample_of(index, prompt, output))
    assert [guess(index, sibling, 1) for _ in range(3)] == [None, None, [9_002]]


def test_ended_samples_cost_a_few_bytes_for_each_token():
    index, prompt = SuffixIndex(8), Prompt([0])
    sample_of(index, prompt)
    tracemalloc.start()
    for _ in range(4):
        index.remove(sample_of(index, prompt, range(1_000, 11_000)))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 6 * 40_000


def test_a_crowded_table_gives_only_true_matches_from_the_samples_own_group():
    random, index, found = Random(0), SuffixIndex(8), 0
    prompts = [Prompt(random.choices(range(6), k=20)) for _ in range(3)]
    samples = [sample_of(index, prompts[number % 3]) for number in range(9)]
    for _ in range(2000):
        sequence = random.choice(samples)
        sequence.output += random.choices(range(6), k=random.choice([1, 1, 4]))
        index.catch_up([sequence])
        if source := index.find(sequence, None):
            found += 1
            wanted = bytes((sequence.prompt.tokens + sequence.output)[-source.length :])
            wanted += bytes(index.continuation(sequence, source, 1))
            assert any(wanted in bytes(s.prompt.tokens + s.output) for s in samples if s.prompt is sequence.prompt)
    assert found > 50


def test_a_group_that_never_ends_keeps_only_its_latest_samples_and_one_that_ends_nothing():
    index, prompt = SuffixIndex(1 << 16), Prompt([0])
    lasting = sample_of(index, prompt)
    for number in range(1, 41):
        index.remove(sample_of(index, prompt, [number, number, 100 + number]))
    for _ in range(40):
        index.catch_up([lasting])
    old, recent = sample_of(index, prompt, [3, 3]), sample_of(index, prompt, [38, 38])
    assert (guess(index, old), guess(index, recent)) == (None, [138])
    for sequence in lasting, old, recent:
        index.remove(sequence)
    assert len(index) == 0
