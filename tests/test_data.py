"""Reading and validating episodes and tables."""

import io
import re
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_dueling.data import episodes_from_table
from sb3_dueling.offline.episodes import read_steps

OBSERVATION_SPACE = spaces.Box(-1, 1, (1,))
ACTION_SPACE = spaces.Discrete(3)
EPISODE = dict(observations=[[0], [1], [2]], actions=[2, 0], rewards=[5, 6], terminations=[0, 1], truncations=[0, 0])


def to_tuples(steps):
    """(observation, action, reward, next observation, terminated, end) for each step, where each is one number."""
    fields = steps.observations, steps.actions, steps.rewards, steps.next_observations, steps.terminations, steps.episode_ends
    return list(zip(*(field.ravel().tolist() for field in fields), strict=True))


def read_table(frame, observation_space=OBSERVATION_SPACE, action_space=ACTION_SPACE, **kwargs):
    return read_steps(episodes_from_table(frame, **kwargs), observation_space, action_space)


def parse_csv(text):
    return pd.read_csv(io.StringIO(text.replace(" ", "\n")))


def make_table(**changes):
    """Episode "a" terminates and "b" is truncated. A value of None drops the column."""
    columns = dict(
        episode=list("aabbb"),
        step=[0, 1, 0, 1, 2],
        obs=[10, 11, 20, 21, 22],
        action=[0, 1, 2, 0, 1],
        reward=[1, 2, 3, 4, 5],
        terminated=[0, 1, 0, 0, 0],
    )
    return pd.DataFrame({name: cells for name, cells in (columns | changes).items() if cells is not None}, index=list("vwxyz"))


SORT_BY_STEP = dict(episode="episode", step="step")
EXPECTED_STEPS = [
    (10, 0, 1, 11, False, False),
    (11, 1, 2, 11, True, True),
    (20, 2, 3, 21, False, False),
    (21, 0, 4, 22, False, True),
]


def test_read_steps_concatenates_episodes():
    truncated = dict(observations=[7.0, 8.0], actions=[[1.0]], rewards=[9], terminations=[False], truncations=[True])
    empty = dict(observations=[3], actions=[], rewards=[], terminations=[], truncations=[])
    steps = read_steps(iter([EPISODE, empty, SimpleNamespace(**truncated)]), OBSERVATION_SPACE, ACTION_SPACE)
    assert to_tuples(steps) == [(0, 2, 5, 1, False, False), (1, 0, 6, 2, True, True), (7, 1, 9, 8, False, True)]
    assert [field.dtype for field in steps[:6]] == [np.float32, np.float32, np.int64, np.float32, bool, bool]
    assert [field.shape for field in steps[:6]] == [(3, 1)] * 2 + [(3,)] * 4
    assert steps.masks is None and steps.next_masks is None


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("one_dict_per_step", [False, True])
def test_read_steps_accepts_dicts_and_images(channels_last, one_dict_per_step):
    space = spaces.Dict(image=spaces.Box(0, 255, (3, 5, 6), np.uint8), room=spaces.Discrete(4))
    images = np.random.default_rng(0).integers(256, size=(3, 3, 5, 6))
    observations = {"image": images.transpose(0, 2, 3, 1) if channels_last else images, "room": [3, 2, 1]}
    if one_dict_per_step:
        observations = [{key: values[step] for key, values in observations.items()} for step in range(3)]
    steps = read_steps(EPISODE | {"observations": observations}, space, ACTION_SPACE)
    assert steps.observations["image"].dtype == np.uint8 and np.array_equal(steps.next_observations["image"], images[1:])
    assert steps.observations["room"].tolist() == [3, 2]


@pytest.mark.parametrize(
    "space, actions, masks",
    [
        (spaces.Discrete(3, start=-1), [1, -1], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), [[6, -1], [5, 1]], [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1], [1, 0, 0, 1, 0]]),
        (spaces.MultiBinary(2), [[1, 0], [0, 1]], [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 1, 0]]),
    ],
)
def test_read_steps_reads_masks(space, actions, masks):
    episode = EPISODE | {"actions": actions, "terminations": [0, 0], "infos": {"action_mask": masks}}
    steps = read_steps([episode, episode | {"infos": [{"action_mask": mask} for mask in masks]}], OBSERVATION_SPACE, space)
    assert steps.actions.tolist() == actions * 2 and steps.masks.dtype == bool and not steps.terminations.any()
    assert steps.masks.tolist() == masks[:2] * 2 and steps.next_masks.tolist() == masks[1:] * 2
    with pytest.raises(ValueError, match=r"Episode 1, step 1, field 'actions'.*forbidden"):
        read_steps([episode, episode | {"actions": [actions[0]] * 2}], OBSERVATION_SPACE, space)
    with pytest.raises(ValueError, match=r"Episode 1, step 0, field 'infos'.*other episodes"):
        read_steps([episode, episode | {"infos": {}}], OBSERVATION_SPACE, space)
    terminal_steps = read_steps(
        episode | {"infos": {"action_mask": [*masks[:2], [0] * len(masks[0])]}}, OBSERVATION_SPACE, space
    )
    assert terminal_steps.terminations.tolist() == [False, True] and terminal_steps.next_masks[1].all()


@pytest.mark.parametrize(
    "field, values, message",
    [
        ("observations", [[0], [0], [np.nan]], "step 2, field 'observations': nan is not a finite"),
        ("observations", [[0], [1e39], [0]], "step 1, field 'observations': 1e+39 is not a finite number in float32"),
        ("observations", [[0], [1]], "step 2, field 'observations': 2 entries, but 2 rewards require 3"),
        ("observations", np.zeros((3, 2)), "step 0, field 'observations': the shape is (2,), but must be (1,)"),
        ("observations", [[0], [1, 2], [0]], "step 1, field 'observations': found [1, 2]"),
        ("observations", {"x": [0, 1, 2]}, "step 0, field 'observations': found a dict"),
        ("actions", [0, 3], "step 1, field 'actions': 3 is outside the space"),
        ("actions", [-1, 0], "step 0, field 'actions': -1 is outside the space"),
        ("actions", [0, 0.5], "step 1, field 'actions': 0.5 is not an integer"),
        ("actions", [0, "left"], "step 1, field 'actions': found 'left'"),
        ("rewards", [0, np.inf], "step 1, field 'rewards': inf"),
        ("rewards", [None, 0], "step 0, field 'rewards': nan"),
        ("terminations", [1, 0], "step 0, field 'terminations': True ends the episode"),
        ("truncations", [1, 0], "step 0, field 'truncations': True ends the episode"),
        ("truncations", [0, 2], "step 1, field 'truncations': 2 is not a flag"),
        ("truncations", None, "no array in the field 'truncations'"),
    ],
)
def test_invalid_episode_error_names_step_and_field(field, values, message):
    with pytest.raises(ValueError, match=f"^Episode 1.*{re.escape(message)}"):
        read_steps([EPISODE, EPISODE | {field: values}], OBSERVATION_SPACE, ACTION_SPACE)


@pytest.mark.parametrize(
    "space, observations, message",
    [
        (spaces.Discrete(2), [0, 1, 2], "step 2.*outside"),
        (spaces.MultiDiscrete([3, 2]), [[2, 1], [1, 2], [0, 0]], "step 1.*outside"),
        (spaces.MultiBinary(1), [[0], [2], [0]], "step 1.*outside"),
        (spaces.Box(0, 255, (1,), np.uint8), [[0], [256], [0]], "step 1.*outside"),
        (spaces.Box(0, 9, (1,), int), [[0], [1.5], [0]], "step 1.*not an integer"),
        (spaces.Box(0, 9, (1,), np.float64), [[0], [1e39], [0]], "step 1.*float32"),
        (spaces.Dict(x=OBSERVATION_SPACE), {"y": [0, 1, 2]}, "no 'x'"),
    ],
)
def test_observations_are_validated_against_space(space, observations, message):
    with pytest.raises(ValueError, match=message):
        read_steps(EPISODE | {"observations": observations}, space, ACTION_SPACE)


@pytest.mark.parametrize(
    "episodes, message", [([], "no steps"), (make_table(), "episodes_from_table"), ("log.csv", "not a str")]
)
def test_read_steps_rejects_non_episodes(episodes, message):
    with pytest.raises(ValueError, match=message):
        read_steps(episodes, OBSERVATION_SPACE, ACTION_SPACE)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it warns about each omitted metadata field
def test_read_steps_accepts_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(x=OBSERVATION_SPACE)
    masks = np.array([[0, 1, 1], [1, 1, 0], [0, 1, 0]], np.int8)
    fields = EPISODE | {"observations": {"x": np.float32(EPISODE["observations"])}, "infos": {"action_mask": masks}}
    buffers = [
        EpisodeBuffer(**fields | {"terminations": [False, end], "truncations": [False, not end]}) for end in (True, False)
    ]
    minari.create_dataset_from_buffers("toy-v0", buffers, observation_space=space, action_space=ACTION_SPACE)
    steps = read_steps(minari.load_dataset("toy-v0"), space, ACTION_SPACE)
    assert steps.next_observations["x"].tolist() == [[1], [2]] * 2 and steps.rewards.tolist() == [5, 6] * 2
    assert steps.terminations.tolist() == [False, True, False, False] and steps.episode_ends.tolist() == [False, True] * 2
    assert steps.next_masks.tolist() == masks[1:].tolist() * 2


@pytest.mark.parametrize(
    "frame, kwargs",
    [
        (make_table(), {}),
        (make_table().iloc[[4, 1, 2, 0, 3]], SORT_BY_STEP),
        (make_table(step=None).iloc[[2, 0, 3, 1, 4]], dict(episode="episode")),
        (make_table().set_index(["episode", "step"])[::-1], SORT_BY_STEP),
        (make_table().rename(columns=str.upper), {}),
        (make_table().convert_dtypes(), {}),
        (make_table().astype("category")[::-1], SORT_BY_STEP),
        (make_table(step=["9", "10", "9", "10", "11"]).astype(str)[::-1], SORT_BY_STEP),
        (make_table(action=[0.0, 1.0, 2.0, 0.0, 1.0], terminated=["false", " TRUE", "False", "0", "false"]), {}),
        (make_table(episode=pd.to_datetime(["2024-01-01"] * 2 + ["2024-01-02"] * 3))[::-1], SORT_BY_STEP),
        (
            make_table(step=None, date=[f"2024-01-{day:02}" for day in (9, 12, 1, 2, 30)])[::-1],
            dict(episode="episode", time="date"),
        ),
        (make_table(step=pd.date_range("2024", periods=5, tz="UTC"))[::-1], SORT_BY_STEP),
        (make_table(step=[0, 5, 0.5, 1, 9])[::-1], dict(episode="episode", time="step")),
        (make_table(episode=None, step=None), {}),
        (make_table(episode=list("aaaaa"), step=range(5)), dict(episode=False)),
        (make_table(episode=None, shop=[1] * 5, week=[1, 1, 2, 2, 2]), dict(episode=["shop", "week"])),
        (make_table(terminated=None, done=[0, 1, 0, 0, 0]), dict(terminated="done")),
        (make_table(terminated=None, done=[0, 1, 0, 0, 1], truncated=[0, 0, 0, 0, 1]), {}),
        (make_table(terminated=None, truncated=[0, 0, 0, 0, 1]), dict(terminated=True)),
        (make_table(truncated=[0, 1, 0, 0, 1]), {}),
        (make_table(done=[0, 1, 0, 0, 1]), {}),
        (make_table(action=[0, 1, 2, 0, None], reward=[1, 2, 3, 4, None], terminated=[False, True, False, False, None]), {}),
        (make_table(obs=[[10], [11], [20], [21], [22]], action=[[0], [1], [2], [0], None]), {}),
        (make_table(next_obs=[11, None, 21, 22, 23])[:4], {}),
        (make_table(next_obs=[0] * 5), dict(next_observations=False)),
    ],
)
def test_table_forms_give_same_transitions(frame, kwargs):
    assert to_tuples(read_table(frame, **kwargs)) == EXPECTED_STEPS


@pytest.mark.parametrize("flags", [("true", ""), ("true", "true"), ("false", "true")])
def test_final_row_with_only_observation(flags):
    frame = parse_csv("obs,action,reward,terminated 1,0,5,{} 2,,,{} 3,1,6,false 4,,,".format(*flags))
    assert to_tuples(read_table(frame)) == [(1, 0, 5, 2, True, True), (3, 1, 6, 4, False, True)]


def test_table_without_ids_or_flags_is_one_episode():
    frame = parse_csv("obs,action,reward 1,0,5 2,1,6 3,2,7")
    assert to_tuples(read_table(frame)) == [(1, 0, 5, 2, False, False), (2, 1, 6, 3, False, True)]


def test_multi_column_observations_and_actions():
    frame = parse_csv("obs_10,obs_2,room,a,b,reward 1,2,0,1,0,5 3,4,1,0,2,6")
    space = spaces.Box(0, 9, (2,))
    actions = spaces.MultiDiscrete([2, 3])
    steps = read_table(frame, space, actions, actions=["a", "b"])
    assert steps.observations.tolist() == [[2, 1]] and steps.actions.tolist() == [[1, 0]]
    kwargs = dict(observations={"x": ["obs_10", "obs_2"], "room": "room"}, actions=["a", "b"], terminated=True)
    steps = read_table(frame, spaces.Dict(x=space, room=ACTION_SPACE), actions, **kwargs)
    assert steps.observations["x"].tolist() == [[1, 2], [3, 4]] and steps.next_observations["room"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="Row 1, column 'b': 2 is outside"):
        read_table(frame, spaces.Dict(x=space, room=ACTION_SPACE), spaces.MultiBinary(2), **kwargs)
    with pytest.raises(ValueError, match=re.escape("Row 0, columns ['obs_10', 'obs_2', 'room']: there is no 'y'")):
        read_table(frame, spaces.Dict(y=space), actions, **kwargs)


def test_episodes_are_sequence_with_row_locations():
    episodes = episodes_from_table(make_table())
    assert len(episodes) == 2 and len(episodes[1:]) == 1
    assert {field: values.tolist() for field, values in episodes[-1].items()} == dict(
        observations=[20, 21, 22], actions=[2, 0], rewards=[3, 4], terminations=[False, False], truncations=[False, True]
    )
    assert to_tuples(read_steps(episodes[::-1], OBSERVATION_SPACE, ACTION_SPACE)) == EXPECTED_STEPS[2:] + EXPECTED_STEPS[:2]
    assert (
        to_tuples(read_steps(episodes + episodes[:1], OBSERVATION_SPACE, ACTION_SPACE)) == EXPECTED_STEPS + EXPECTED_STEPS[:2]
    )
    for subset in episodes[::-1], episodes[1], [EPISODE | {"actions": [0, 0]}, *episodes], [episodes[:1], episodes[1:]]:
        with pytest.raises(ValueError, match="Row 'x', column 'action'"):
            read_steps(subset, OBSERVATION_SPACE, spaces.Discrete(2))


@pytest.mark.parametrize(
    "frame, kwargs, message",
    [
        (make_table(obs=[1, 1, 1, None, 1]), {}, "Row 'y', column 'obs': the value is missing"),
        (make_table(obs=[1, 1, 1, 1, 1e39])[::-1], SORT_BY_STEP, "Row 'z', column 'obs'.*float32"),
        (make_table(obs=[[1], [1], [1, 2], [1], [1]]), {}, "Row 'x', column 'obs'.*shape"),
        (make_table(), dict(observations=["obs", "step"]), r"Row 'v', columns \['obs', 'step'\]: the shape"),
        (make_table(next_obs=[11, 1e39, 21, 22, 23]), {}, "Row 'w', column 'next_obs'.*float32"),
        (make_table(next_obs=[11, 12, 21, 22, None]), {}, "Row 'z', column 'next_obs'.*missing"),
        (make_table(next_obs=[11, 12, 21, 0, 23]), {}, "Row 'y', column 'next_obs'.*differs from 'obs'.*`episode=`"),
        (make_table(), dict(next_observations=["obs", "step"]), "must have the layout of"),
        (make_table(action=[0, 3, 0, 0, 0])[::-1], SORT_BY_STEP, "Row 'w', column 'action': 3 is outside"),
        (make_table(action=[0, 3, 0, 0, 0]).set_axis([7] * 5), {}, r"Row 7 \(at position 1\), column 'action'"),
        (make_table(action=[0, 0, 0.5, 0, 0]), {}, "Row 'x', column 'action'.*not an integer"),
        (make_table(action=[0, 0, "up", 0, 0]), {}, "Row 'x', column 'action': 'up' is not a number"),
        (make_table(action=[0, 0, None, 0, 0], reward=[0, 0, None, 0, 0]), {}, "Row 'x', column 'action'.*missing"),
        (make_table(reward=[0, np.inf, 0, 0, 0]), {}, "Row 'w', column 'reward'"),
        (make_table(terminated=[0, 1, 2, 0, 0]), {}, "Row 'x', column 'terminated': a flag"),
        (make_table(terminated=[0, 1, None, 0, 0]), {}, "Row 'x', column 'terminated': a flag"),
        (make_table(terminated=[0, 1, 0, 1, 0]), {}, "Row 'y', column 'terminated'.*id continues.*`episode=False`"),
        (make_table(truncated=[1, 0, 0, 0, 0]), {}, "Row 'v', column 'truncated'.*id continues"),
        (
            make_table(terminated=None, done=[0, 1, 0, 0, 1]),
            {},
            "Row 'w', column 'done'.*`terminated='done'`.*`truncated='done'`",
        ),
        (make_table(terminated=None), {}, "Row 'w', column 'episode'.*`terminated=True`"),
        (make_table(terminated=None, truncated=[0, 1, 0, 0, 0]), {}, "Row 'z', column 'episode'.*`terminated=True`"),
        (make_table(step=[0, 1, 0, 1, 1]), SORT_BY_STEP, "Row 'z', column 'step'.*twice.*`episode=`"),
        (make_table(step=[0, 1, 0, 1, 3]), {}, "Row 'z', column 'step'.*missing.*`time='step'`"),
        (make_table(step=[0, 1, 0, None, 2]), {}, "Row 'y', column 'step'.*missing"),
        (make_table(step=None, date=["2024-01-01", "2/1/2024", *"xyz"]), {}, "Row 'w', column 'date'.*pd.to_datetime"),
        (make_table(episode=["a", "a", None, "b", "b"]), {}, "Row 'x', column 'episode'.*missing"),
        (make_table(reward=None), {}, "Pass `reward=`"),
        (make_table(state=[0] * 5), {}, "are ambiguous. Pass `observations=`"),
        (make_table(), dict(actions="order"), "`actions=` names the column 'order'"),
        (make_table(), dict(reward=["reward", "step"]), "takes one column"),
        (make_table().rename(columns={"step": "obs"}), {}, "two columns named 'obs'"),
        (make_table()[:0], {}, "no steps"),
        (make_table()[4:], {}, "no steps"),
        (EPISODE, {}, "must be a pandas DataFrame"),
    ],
)
def test_invalid_table_error_names_row_and_column(frame, kwargs, message):
    with pytest.raises(ValueError, match=message):
        read_table(frame, **kwargs)


@pytest.mark.filterwarnings("ignore:.*has one row and no outcome")
@pytest.mark.parametrize("seed", range(16))
def test_random_tables_match_reference_loop(seed):
    rng = np.random.default_rng(seed)
    has_next = seed % 2
    has_ids = seed % 4 < 2
    rows = []
    expected = []
    for episode_id in range(20):
        length = rng.integers(1, 5)
        terminated = rng.random() < 0.5
        has_final_row = rng.random() < 0.5
        states = rng.integers(99, size=length + 1)
        actions = rng.integers(3, size=length)
        rewards = rng.integers(9, size=length)
        for step in range(length):
            flags = dict(terminated=step == length - 1 and terminated, truncated=step == length - 1 and not terminated)
            transition = dict(obs=states[step], action=actions[step], reward=rewards[step], next_obs=states[step + 1])
            rows.append(dict(episode=episode_id, **transition, **flags))
        if has_final_row:
            rows.append(dict(episode=episode_id, obs=states[length]))
        elif not has_next and terminated:
            states[length] = states[length - 1]
        elif not has_next:
            length -= 1
        for step in range(length):
            is_last = step == length - 1
            expected.append((states[step], actions[step], rewards[step], states[step + 1], terminated and is_last, is_last))
    frame = pd.DataFrame(rows).assign(step=range(len(rows))).sample(frac=1, random_state=seed)
    frame = frame.drop(columns=["next_obs"] * (not has_next) + ["episode"] * (not has_ids))
    episodes = episodes_from_table(frame, episode="episode" if has_ids else None, step="step")
    assert to_tuples(read_steps(episodes, OBSERVATION_SPACE, ACTION_SPACE)) == expected
    assert to_tuples(read_steps([dict(episode) for episode in episodes], OBSERVATION_SPACE, ACTION_SPACE)) == expected


def round_trip_csv(frame, index=False, **kwargs):
    return pd.read_csv(io.StringIO(frame.to_csv(index=index)), **kwargs)


@pytest.mark.parametrize(
    "column, values",
    [
        ("week", [51, 52, 52, 1, 2]),
        ("day", [30, 31, 31, 1, 2]),
        ("date", ["30012024", "31012024", "31012024", "01022024", "02022024"]),
        ("date", ["30/01/2024", "31/01/2024", "31/01/2024", "01/02/2024", "02/02/2024"]),
    ],
)
def test_unnamed_time_column_never_reorders_rows(column, values):
    frame = round_trip_csv(make_table(step=None, **{column: values}))
    with pytest.raises(ValueError, match=f"column '{column}'.*`time=False`"):
        read_table(frame)
    assert to_tuples(read_table(frame, time=False)) == EXPECTED_STEPS


def test_time_may_restart_with_each_episode():
    frame = round_trip_csv(make_table(episode=None, step=None, time=[0.0, 0.5, 0.0, 0.5, 1.0]))
    assert to_tuples(read_table(frame)) == EXPECTED_STEPS


@pytest.mark.parametrize(
    "order, message", [([0, 2, 1, 3, 4], "`episode='episode'`"), ([0, 1, 3, 2, 4], "`step='step'` to sort")]
)
def test_default_names_never_reorder_rows(order, message):
    frame = make_table().iloc[order]
    with pytest.raises(ValueError, match=message):
        read_table(frame)
    assert to_tuples(read_table(frame, **SORT_BY_STEP)) == EXPECTED_STEPS


@pytest.mark.parametrize("column", ["Next_State", "state_next", "Next State", "next_obs"])
def test_next_observation_column_is_never_ignored(column):
    frame = pd.DataFrame({"state": [1, 5, 3], "action": 0, "reward": 1, column: [2, 6, 4]})
    with pytest.raises(ValueError, match=f"'{column}'.*`next_observations=False`"):
        read_table(frame)
    steps = read_table(frame.assign(row=range(3)), episode="row", next_observations=column, terminated=False)
    assert steps.next_observations.ravel().tolist() == [2, 6, 4]


@pytest.mark.parametrize("column", ["run_id", "customer", "finished"])
def test_unused_column_that_may_split_episodes_is_rejected(column):
    frame = make_table(episode=None, step=None, terminated=None, **{column: [7, 7, 8, 8, 8]})
    with pytest.raises(ValueError, match=f"Row 'x', column '{column}'.*`episode='{column}'`"):
        read_table(frame)
    assert len(episodes_from_table(frame, episode=column, terminated=False)) == 2
    assert len(episodes_from_table(frame, episode=False)) == 1


@pytest.mark.parametrize("frequency", ["D", "W", "MS", "B"])
def test_dates_passed_as_step_must_have_no_gap(frequency):
    dates = pd.date_range("2024-01-01", periods=70, freq=frequency)
    frame = round_trip_csv(pd.DataFrame(dict(date=dates, obs=range(70), action=0, reward=1)))
    if frequency != "B":  # weekends are gaps
        assert len(read_table(frame, step="date").rewards) == 69
    frame = frame.drop(range(3, 63))
    with pytest.raises(ValueError, match=r"Row 63, column 'date'.*missing.*`time='date'`"):
        read_table(frame, step="date")
    assert len(read_table(frame, time="date").rewards) == 9


def test_shuffled_file_with_saved_index_is_rejected():
    frame = pd.DataFrame(dict(obs=range(6), action=0, reward=1)).sample(frac=1, random_state=0)
    frame = round_trip_csv(frame, index=True)
    with pytest.raises(ValueError, match=r"column 'Unnamed: 0'.*shuffled.*`step=`"):
        read_table(frame)
    assert read_table(frame, step="Unnamed: 0").observations.ravel().tolist() == list(range(5))


@pytest.mark.parametrize("spelling", ["north ", "NORTH", "north."])
def test_near_duplicate_ids_are_rejected(spelling):
    frame = round_trip_csv(make_table(step=None, episode=["east", "east", "north", spelling, "north"]))
    with pytest.raises(ValueError, match=f"column 'episode'.*'{spelling}'.*`episode=`"):
        read_table(frame, episode="episode")


def test_id_without_any_step_warns():
    frame = make_table(step=None, terminated=None, episode=["east", "east", "north", "nroth", "north"])
    with pytest.warns(UserWarning, match="Row 'y', column 'episode'.*skipped"):
        read_table(frame, episode="episode", terminated=False)


@pytest.mark.parametrize(
    "frame, kwargs",
    [
        (
            make_table(step=None, terminated=None, truncated=[0, 0, 0, 0, 1]).rename(columns={"episode": "Episode ID"}),
            dict(terminated=True),
        ),
        (make_table(episode=None, step=None).rename(columns={"terminated": "terminated "}), {}),
        (make_table(terminated=["no", "Yes", "No", " no", "N"]), {}),
        (make_table().add_prefix(" "), {}),
        (make_table().add_prefix(" "), dict(observations="obs", **SORT_BY_STEP)),
    ],
)
def test_common_spellings_are_read(frame, kwargs):
    assert to_tuples(read_table(round_trip_csv(frame), **kwargs)) == EXPECTED_STEPS


@pytest.mark.parametrize("shape", [(1,), (40,), (2, 3)])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda array: tuple(array.ravel())])
def test_array_cells_written_by_to_csv(shape, convert):
    values = np.random.default_rng(0).normal(size=(5, *shape)).round(3)
    frame = round_trip_csv(make_table(obs=[convert(value) for value in values]))
    steps = read_table(frame, spaces.Box(-9, 9, shape))
    np.testing.assert_array_equal(steps.observations, values[:4].astype(np.float32))


@pytest.mark.parametrize("cell", [np.zeros(2000), "(1.5)"], ids=["elided_array", "negative_in_parentheses"])
def test_ambiguous_cell_is_rejected(cell):
    with pytest.raises(ValueError, match=r"(?s)Row 0, column 'obs'.*not a number"):
        read_table(round_trip_csv(make_table(obs=[cell] * 5)))


@pytest.mark.parametrize("kwargs", [{}, dict(episode="episode", time="date")])
def test_pyarrow_backend(kwargs):
    pyarrow = pytest.importorskip("pyarrow")
    frame = make_table(
        step=None,
        date=pd.date_range("2024", periods=5),
        action=[0, 1, 2, 0, None],
        reward=[1, 2, 3, 4, None],
        terminated=[False, True, False, False, None],
    )
    frame = round_trip_csv(frame, engine="pyarrow", dtype_backend="pyarrow")
    assert to_tuples(read_table(frame, **kwargs)) == EXPECTED_STEPS
    frame["obs"] = pd.array([[value] for value in frame["obs"]], pd.ArrowDtype(pyarrow.list_(pyarrow.int64())))
    assert to_tuples(read_table(frame, **kwargs)) == EXPECTED_STEPS


def make_random_table(rng):
    """Return a CSV round trip of random episodes in a random form, the arguments that describe it, and its steps."""
    rows = []
    expected = []
    for episode in range(4):
        length = rng.integers(2, 6)
        is_terminated = rng.random() < 0.5
        states = rng.integers(999, size=length + 1)
        for step in range(length):
            is_last = step == length - 1
            action = rng.integers(3)
            reward = rng.integers(9)
            rows.append(
                dict(
                    episode=episode,
                    step=step,
                    obs=states[step],
                    action=action,
                    reward=reward,
                    terminated=is_terminated and is_last,
                    next_obs=states[step + 1],
                )
            )
            expected.append((states[step], action, reward, states[step + 1], is_terminated and is_last, is_last))
        if not is_terminated:
            rows.append(dict(episode=episode, step=length, obs=states[length], terminated=False))
    frame = pd.DataFrame(rows)
    names = dict(
        episode=rng.choice(["episode", "Episode ID", "run_id"]).item(),
        step=rng.choice(["step", " Step", "time", "week", "date"]).item(),
        terminated=rng.choice(["terminated", "terminated ", "Is Terminal", "done"]).item(),
        next_obs=rng.choice(["next_obs", "Obs Next", "next_state"]).item(),
    )
    kwargs = dict(episode=names["episode"], step=names["step"], terminated=names["terminated"])
    if rng.random() < 0.5:
        kwargs["next_observations"] = names["next_obs"]
    else:
        frame = frame.drop(columns="next_obs")
        expected = [(*step[:3], step[0], *step[4:]) if step[4] else step for step in expected]
    if names["step"] == "date":
        frame["step"] = pd.Timestamp("2024-01-30") + pd.to_timedelta(frame["step"], unit="D")
    if rng.random() < 0.5:
        frame["episode"] = "shop " + frame["episode"].astype(str)
    if rng.random() < 0.5:
        frame["terminated"] = frame["terminated"].map({True: "Yes", False: "no"})
    if rng.random() < 0.5:
        for column in {"obs", "next_obs"} & set(frame):
            frame[column] = [None if np.isnan(value) else np.array([value]) for value in frame[column]]
    orders = [frame.index, frame.index, frame.index[::-1], np.argsort(frame["step"], stable=True), rng.permutation(len(frame))]
    frame = frame.iloc[orders[rng.integers(len(orders))]].rename(columns=names)
    read_options = dict(dtype_backend="numpy_nullable") if rng.random() < 0.5 else {}
    return round_trip_csv(frame, index=rng.random() < 0.5, **read_options), kwargs, expected


def split_episodes(steps):
    stops = [index + 1 for index, step in enumerate(steps) if step[-1]]
    return sorted(steps[start:stop] for start, stop in pairwise([0, *stops]))


def test_random_table_forms_give_the_episodes_or_an_error():
    n_loaded = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        frame, kwargs, expected = make_random_table(rng)
        assert to_tuples(read_table(frame, **kwargs)) == expected, seed
        try:
            steps = read_table(frame, **{name: value for name, value in kwargs.items() if rng.random() < 0.5})
        except ValueError as error:
            assert re.search(r"column.*`\w+=", str(error)), seed
        else:
            # Unless `episode` is passed, complete episodes keep the table's order.
            assert split_episodes(to_tuples(steps)) == split_episodes(expected), seed
            n_loaded += 1
    assert n_loaded >= 25
