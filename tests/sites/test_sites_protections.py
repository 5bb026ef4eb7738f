"""The protections between real sites, and the secure sum's protocol."""

import json
from threading import Event

import numpy as np
import pytest
from site_support import HOSPITALS, by_owner, finished, write_hospitals
from support import Heard, make_vectors, model_bytes

import fedco
from fedco.protect import secure
from fedco.protect.budget import Ledger
from fedco.protect.secure import Breach, Party
from fedco.sites import masking, post
from fedco.sites.member import Member
from fedco.sites.trust import PEM, Peers

NAMES = "01234"
SETTINGS = {"model": "linear", "method": "scaffold+aca", "rounds": 2, "epochs": 1, "engine": {"threads": 1}}


@pytest.fixture
def data():
    return make_vectors() | {"client_train": np.arange(240) ** 2 // 11520, "client_test": np.arange(80) % 5}


@pytest.mark.parametrize("step", ["train", *masking.STEPS])
def test_a_secure_sum_is_the_plain_sum_though_a_site_drops_out(step, network, data, monkeypatch, miss_deadline):
    """Site 2 fails in the last round, at each step in turn. It counts if its masked update came."""
    do, collect, last, plain, sums, over = Member.do, masking.Gathering.collect, Event(), {}, [], Event()

    def failing(member, task, *rest):
        name = member._site.credentials.name
        if task.kind == "train" and task.values["round"] == 2:
            last.set()
        if name == "2" and last.is_set() and task.kind == step and not over.is_set():
            over.set()
            miss_deadline()
            raise SystemExit
        message = do(member, task, *rest)
        if task.kind == "train":
            plain[name] = member._masker.held
        return message

    def watching(gathering, task, *rest):
        total, present = collect(gathering, task, *rest)
        if "parameters" in total.values:
            sums.append((total, [plain[name] for name in present]))
        return total, present

    monkeypatch.setattr(Member, "do", failing)
    monkeypatch.setattr(masking.Gathering, "collect", watching)
    made = network(NAMES)
    served = made.serve(secure_sum=True, **SETTINGS)
    sites = [made.join(name, own) for name, own in by_owner(data).items()]
    real = finished(served, *sites[:2], *sites[3:])[0]
    assert real.metrics[1]["clients"] == ([0, 1, 2, 3, 4] if step in ("confirm", "reveal") else [0, 1, 3, 4])
    assert ("train_loss" in real.metrics[1]) == (step in ("confirm", "reveal"))
    assert len(sums) == 2 and "weights" not in real.metrics[0]
    for total, parts in sums:
        assert total.values.keys() == parts[0].values.keys()
        for key, value in total.values.items():
            np.testing.assert_array_equal(value, sum(part.values[key] for part in parts))


def test_a_secure_run_has_the_plain_model_and_tells_of_no_one_site(network, train, tmp_path, monkeypatch):
    files, seen, put, heard = write_hospitals(tmp_path), [], post.Office._put, Heard()
    monkeypatch.setattr(post.Office, "_put", lambda *values: seen.append(values[-1]) or put(*values))
    same = {"label": "label", "site": "site", "method": "aca+discriminant", "rounds": 2, "epochs": 1}
    made = network(HOSPITALS)
    served = made.serve(secure_sum=True, engine={"threads": 1}, report=True, **same)
    real, bern, *_ = finished(served, *(made.join(name, file, progress=heard) for name, file in files.items()))
    plain = train(data=tmp_path / "all.csv", **same)
    assert model_bytes(real) == model_bytes(plain) and real.summary["confusion"] == plain.summary["confusion"]
    assert bern.summary["site_accuracy"] == plain.summary["client_accuracy"][0]
    assert not real.summary.keys() & {"sites", "client_accuracy"} and "counts" not in real.clients()
    assert len(json.loads((real.folder / "federation.json").read_text())["tallies"]) == 1
    heads = [json.loads(message.partition(b"\n")[0]) for message in seen]
    assert {key for head in heads for key in head} == {
        "kind",
        "classes",
        "columns",
        "keys",
        "shapes",
        "boxes",
        "signatures",
        "shares",
    }
    masked = np.frombuffer(max(seen, key=len).partition(b"\n")[2], np.uint8)
    assert abs(masked.mean() - 127.5) < 1 and (real.folder / "report.html").exists()
    assert any("Check their keys" in note for note in heard.notes)


@pytest.fixture
def parties(network):
    made = network("abcde")
    certificates = {name: made.federation.certificate(name).public_bytes(PEM).decode() for name in "abcde"}
    peers = {name: Peers(made.credentials(name), certificates) for name in "abcde"}
    with pytest.raises(ValueError, match="a"):
        Peers(made.credentials("a"), certificates | {"a": certificates["b"]})
    return {name: Party(name, b"session", own.sign, own.signed) for name, own in peers.items()}


def test_keys_must_be_signed_and_three_sites_at_least(parties):
    roster = {name: party.keys for name, party in parties.items()}
    with pytest.raises(Breach, match="not signed"):
        parties["a"].share(roster | {"b": roster["c"]})
    with pytest.raises(Breach, match="too few to hide one"):
        parties["b"].share({name: roster[name] for name in "ab"})
    with pytest.raises(Breach, match="out of turn"):
        parties["b"].share(roster)


def test_a_coordinator_cannot_call_a_site_gone_to_some_and_there_to_others(parties):
    roster = {name: party.keys for name, party in parties.items()}
    boxes = {name: party.share(roster) for name, party in parties.items()}
    for name, party in parties.items():
        assert party.mask({sender: boxes[sender][name] for sender in boxes}, np.zeros(9, np.uint64), "shapes").all()
    signed = {name: parties[name].confirm("abcde" if name in "abe" else "abcd") for name in parties}
    with pytest.raises(Breach, match="too few"):
        parties["c"].reveal({name: signed[name] for name in "cd"})
    with pytest.raises(Breach, match="same survivors"):
        parties["d"].reveal({name: signed[name] for name in "acd"})
    assert len(parties["a"].reveal({name: signed[name] for name in "abe"})["e"]) == secure.SEED
    with pytest.raises(Breach, match="out of turn"):
        parties["a"].reveal({name: signed[name] for name in "abe"})


def test_sites_that_were_given_different_layouts_reveal_nothing(parties):
    roster = {name: party.keys for name, party in parties.items()}
    boxes = {name: party.share(roster) for name, party in parties.items()}
    for name, party in parties.items():
        party.mask({sender: boxes[sender][name] for sender in boxes}, np.zeros(9, np.uint64), str(name == "a"))
    signed = {name: party.confirm("abcde") for name, party in parties.items()}
    with pytest.raises(Breach, match="and shapes"):
        parties["a"].reveal(signed)


def test_a_site_that_sends_nonsense_is_one_of_the_faulty(network, data, monkeypatch):
    do = Member.do

    def garbled(member, task, *rest):
        message = do(member, task, *rest)
        return message[:-9] if (member._site.credentials.name, task.kind) == ("3", "train") else message

    monkeypatch.setattr(Member, "do", garbled)
    real, _ = network(NAMES).run(by_owner(data), robust="multi-krum", **SETTINGS)
    assert [line["left_out"] for line in real.metrics] == [{"3": 1}] * 2


def test_a_rule_with_compression_gives_the_simulations_bytes_and_traffic(network, data, train):
    same = {**SETTINGS, "model": "mlp", "robust": "multi-krum", "compress": "top-k"}
    simulated, (real, _) = train(data=data, partition="natural", **same), network(NAMES).run(by_owner(data), **same)
    assert model_bytes(real) == model_bytes(simulated)
    assert real.metrics[1]["left_out"] == simulated.metrics[1]["left_out"]
    assert real.summary["bytes_up"] == pytest.approx(simulated.summary["bytes_up"], rel=0.002)


@pytest.mark.parametrize(("unit", "secure_sum"), [("record", False), ("record", True), ("client", True)])
def test_private_sites_finish_and_send_only_what_is_accounted_for(unit, secure_sum, network, tmp_path):
    files = write_hospitals(tmp_path)
    settings = {"label": "label", "dp_epsilon": 500, "dp_unit": unit, "rounds": 3, "secure_sum": secure_sum}
    real, sites = network(HOSPITALS).run(files, **settings)
    assert real.summary["privacy"]["epsilon"] <= 500 and "counts" not in real.clients()
    assert real.summary["columns"][0]["mean"][0] == pytest.approx(54, abs=12)
    lines = list(map(json.loads, (sites["bern"].folder / "sent.jsonl").read_text().splitlines()))
    assert [line["task"] for line in lines if line["task"] not in masking.STEPS] == [
        "offer",
        "tally",
        *["train"] * 3,
        "grade",
        "deliver",
    ]
    if not secure_sum:
        assert lines[1]["json"].keys() == {"rows", "validation_rows", "test_rows", "histograms"}
        assert lines[2]["tensors"].keys() == {"parameters", "statistics", "counters", "weight"}


def test_a_site_spends_no_more_than_its_budget_whatever_it_is_asked(network, data, tmp_path):
    made, own = network("01"), by_owner(data)

    def spend(line):
        if line["round"] == 1:  # as if it had been asked twice more, and had answered too late
            ledger = Ledger.read(tmp_path / "0/run")
            assert ledger.rounds == 1
            ledger.model_copy(update={"rounds": 3}).write(tmp_path / "0/run")

    made.run(
        {name: own[name] for name in "01"}, dp_epsilon=50, dp_unit="record", rounds=3, model="linear", on_round=spend
    )
    lines = map(json.loads, (tmp_path / "0/run/sent.jsonl").read_text().splitlines())
    assert [any(line["tensors"]["parameters"]["values"]) for line in lines if line["task"] == "train"] == [
        True,
        False,
        False,
    ]


def test_a_site_takes_no_less_protection_than_it_asks_for(network, data):
    made, own = network("0"), by_owner(data)["0"]
    served = made.serve(dp_epsilon=50, dp_unit="record", rounds=1, model="linear")
    for demand in {"dp_epsilon": 49}, {"dp_epsilon": 50, "dp_delta": 1e-6}, {"secure_sum": True}:
        with pytest.raises(fedco.UserError, match="This site asks for"):
            finished(made.join("0", own, **demand))
    with pytest.raises(fedco.UserError, match="no privacy without --dp-epsilon"):
        finished(made.join("0", own, dp_delta=1e-6))
    assert not (made.folder / "0/run/sent.jsonl").exists()
    finished(served, made.join("0", own, dp_epsilon=50))


def test_a_site_spends_no_second_budget_unless_it_joins_again(network, data):
    made, own, same = network("0"), by_owner(data)["0"], {"dp_unit": "record", "rounds": 1, "model": "linear"}
    site = made.join("0", own)
    with pytest.raises(fedco.UserError, match="given away"):  # which is known only after the histograms
        finished(made.serve(dp_epsilon=50, dp_delta=0.5, **same))
    served = made.serve(dp_epsilon=50, **same)
    with pytest.raises(fedco.UserError, match="costs its own ε"):
        finished(site)
    with pytest.raises(fedco.UserError, match="another run"):
        finished(made.join("0", own))
    assert Ledger.read(made.folder / "0/run").scale
    finished(served, made.join("0", own, out=made.folder / "second"))
