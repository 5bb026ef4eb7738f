"""Who is let in, and which messages are taken. Every peer is the test's own, on loopback."""

import asyncio
import ssl
from contextlib import ExitStack, closing
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
import support
import torch
from nvflare.fuel.f3.message import Message
from site_support import Network, finished, in_thread, write_hospitals

import fedco
from fedco.config import Config
from fedco.engine.census import Census
from fedco.engine.evaluation import Evaluate
from fedco.engine.sums import LIMIT, Sum
from fedco.engine.training import Train
from fedco.events import Listener
from fedco.models.weights import Weights
from fedco.sites import link, messages, post, results, trust
from fedco.sites.agreeing import on_names
from fedco.sites.agreement import Agreement, Column, Offer
from fedco.sites.holding import Holding
from fedco.sites.messages import Task, Unsound, unpack
from fedco.sites.terms import Plan, Run, hashed

WEIGHTS = Weights(torch.ones(3), torch.tensor([-torch.inf, 1]), torch.zeros(1, dtype=torch.int64))


@pytest.fixture
def echo(network, monkeypatch):
    """A coordinator that has admitted a and b, and keeps what reaches it."""
    made = network("ab")
    made.heard = []
    monkeypatch.setattr(link, "TIMEOUT", 2.5)
    monkeypatch.setattr(link, "DIALLING", 2.5)

    def answer(identity, message):
        made.heard.append((made.federation.member(identity), message))
        return message[:10]

    with link.listening(made.address, made.federation.credentials, answer), ExitStack() as stack:
        made.line = lambda credentials: stack.enter_context(closing(link.Line(made.address, credentials)))
        first = made.line(made.credentials("a"))
        support.wait_until(lambda: in_thread(first.call, b"hello").exception() is None, 20)
        assert made.heard.pop() == ("a", b"hello")
        made.heard.clear()
        made.a = first
        yield made


def dial(made, context):
    async def connect():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"wss://{made.address}/f3", ssl=context):
            return True

    return asyncio.run(connect())


def test_no_certificate_and_a_foreign_one_are_refused(echo, tmp_path):
    foreign = Network(tmp_path / "other", "a").credentials("a")
    assert dial(echo, link._context(echo.credentials("b"), server=False))
    bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bare.check_hostname, bare.verify_mode = False, ssl.CERT_NONE
    trusting = link._context(foreign._replace(authority=echo.federation.credentials.authority), server=False)
    for context in bare, trusting:
        with pytest.raises(aiohttp.ClientError):
            dial(echo, context)
    with pytest.raises(fedco.UserError, match="not the coordinator of the federation"):
        echo.line(foreign).call(b"hello")
    assert echo.heard == []


def test_a_site_trusts_its_federation_alone_and_no_site_as_its_coordinator(network):
    made = network("ab")
    assert len(link._context(made.credentials("a"), server=False).get_ca_certs()) == 1
    impostor = made.credentials("b")._replace(identity=trust.COORDINATOR)
    with (
        link.listening(made.address, impostor, lambda *_: b"work"),
        closing(link.Line(made.address, made.credentials("a"))) as line,
    ):
        support.wait_until(lambda: isinstance(in_thread(line.call, b"hello").exception(), fedco.UserError), 20)


def test_anothers_name_is_refused(echo):
    own, other = echo.credentials("b"), echo.credentials("a")
    with pytest.raises(link.Unreachable):
        echo.line(own._replace(identity=other.identity + "x")).call(b"hello")
    line = echo.line(own)
    line.call(b"own")
    line.cell.add_outgoing_request_filter("*", "*", lambda message: message.set_header("cn__origin", other.identity))
    with pytest.raises(link.Unreachable):
        line.call(b"as a")
    assert echo.heard == [("b", b"own")]


def test_a_revoked_certificate_stays_so_when_its_name_is_admitted_again(network, tmp_path):
    made = network("a")
    old, office = made.credentials("a"), post.Office(made.federation, print)
    with pytest.raises(fedco.UserError, match="admitted already"):
        made.admit("A", tmp_path / "twin")
    made.federation.revoke("a")
    new = trust.Credentials.read(made.admit("a", tmp_path / "again"))
    call = messages.pack(post.Call(verb="get"))
    assert [unpack(post.Answer, office.answer(one.identity, call))[0].status for one in (old, new)] == [
        "refused",
        "closed",
    ]


def test_one_site_cannot_reach_another_nor_have_objects_decoded(echo):
    b, reached = echo.line(echo.credentials("b")), []
    b.call(b"here")
    b.cell.add_incoming_filter("*", "*", reached.append)
    b.cell.in_filter_reg.reg["*:*"].reverse()  # so that it sees even what the site itself would drop
    for target, payload in (echo.credentials("b").identity, b"psst"), (trust.COORDINATOR, {"an": "object"}):
        reply = echo.a.cell.send_request(link.CHANNEL, link.CHANNEL, target, Message({}, payload), 0.5)
        assert reply.get_header("cn__return_code") == "timeout"
    assert reached == [] and echo.heard == [("b", b"here")]


def test_an_oversized_message_is_refused(echo):
    with pytest.raises(link.Unreachable):
        echo.a.call(bytes(link.MAX_MESSAGE + 1))
    assert echo.heard == []


def test_an_oversized_result_is_refused_at_its_first_piece_and_a_repeated_one_counts_once(network):
    made, taken = network("ab"), []
    office = post.Office(made.federation, print)
    asked = in_thread(office.ask, b"task", dict.fromkeys("ab", post.Own()), lambda *got: taken.append(got), 2, limit=8)

    def call(site, piece=b"", **values):
        return unpack(
            post.Answer, office.answer(made.credentials(site).identity, messages.pack(post.Call(**values), piece))
        )[0]

    ticket = call("a", verb="next").ticket
    assert "the limit is 8" in call("a", b"1", verb="put", ticket=ticket, size=9).reason
    assert call("a", b"12", verb="put", ticket="old", size=2).status == "closed"
    for site in "aab":
        assert call(site, b"12", verb="put", ticket=ticket, size=2).status == "ok"
    assert finished(asked) == [{"a": 2, "b": 2}] and taken == [("a", b"12"), ("b", b"12")]


@pytest.mark.parametrize("seed", range(5))
def test_a_sum_arrives_as_it_left(seed):
    rng, total = np.random.default_rng(seed), Sum()
    for bits in 0, 8, 31, 32, 39, 40, 47, 48, 61:
        total.values[str(bits)] = np.append(rng.integers(-(2**bits), 2**bits, 50), [2**bits, -(2**bits)])
        total.reach[str(bits)] = 2**bits
    total.add("scalar", -1.5)
    total.add("empty", torch.zeros(0))
    found = messages.as_sum(messages.of_sum(total))[0]
    assert found.reach == total.reach
    for key, value in total.values.items():
        np.testing.assert_array_equal(found.values[key], value, strict=True)


def update(**changes):
    total = Sum()
    shapes = {
        "parameters": torch.ones(3),
        "statistics": torch.ones(2),
        "counters": torch.ones(1),
        "weight": 1,
        "loss": 1,
    }
    for key, value in (shapes | changes).items():
        if value is not None:
            total.add(key, value)
    return total


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters": torch.ones(4)}, r"shape \(4,\), where \(3,\)"),
        ({"loss": None}, "lacks loss"),
        ({"weight": -1}, "below zero"),
        ({"more": 1}, "where none is expected"),
        ({"sent own": torch.ones(1)}, r"where \(2,\)"),
    ],
)
def test_a_result_of_the_wrong_shape_is_refused(changes, message):
    census, request = Census(["a"], ("x", "y"), np.ones(1), None, 1, 0, None), Train(1, WEIGHTS, {}, 1, 1)

    def check(own):
        worker = SimpleNamespace(config=Config())
        results.check_shapes(request, 0, results.shapes_of(own), {"sent own": (2,)}, census, worker)
        results.check_values(request, own, 1)

    check(update())
    with pytest.raises(Unsound, match=message):
        check(update(**changes))


def test_numbers_past_the_range_and_bytes_that_are_no_tensors_are_refused():
    huge = Sum({"weight": np.array(LIMIT)}, {"weight": LIMIT})
    for body in messages.of_sum(huge), b"{}\n\x80\x04 not tensors":
        with pytest.raises(Unsound):
            messages.as_sum(body)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters": torch.tensor([1, torch.nan, 1])}, "not finite"),
        ({"statistics": torch.tensor([-torch.inf, torch.inf])}, "not finite"),
        ({"parameters": torch.ones(4)}, "another shape"),
        ({"counters": torch.zeros(1)}, "or type"),
    ],
)
def test_a_site_checks_the_model_that_it_is_sent(changes, message):
    def sent(weights):
        return messages.as_request(*unpack(Task, messages.of_request(Evaluate(weights, True))), WEIGHTS)

    assert sent(WEIGHTS).final is True
    with pytest.raises(Unsound, match=message):
        sent(WEIGHTS._replace(**changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "FILE:Model"},
        {"method": "fedavg+FILE:Model"},
        {"Model": "FILE:Model"},
        {"model": "timm/local-dir:FILE"},
        {"data": "FILE"},
        {" Data": "FILE"},
        {"executor": "ray"},
        {"ray_address": "127.0.0.1:1"},
    ],
)
def test_a_site_opens_no_path_and_no_address_that_the_coordinator_names(settings, tmp_path):
    (file := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nModel = None")
    named = {key: value.replace("FILE", str(file)) for key, value in settings.items()}
    with pytest.raises(Unsound):
        Plan.of(Run(name="run"), Config()).model_copy(update={"settings": named}).config([], {})
    assert not (tmp_path / "ran").exists()


def test_a_model_is_the_sites_own_file_of_the_same_hash(tmp_path):
    theirs, same, other = (tmp_path / f"{name}.py" for name in ("theirs", "same", "other"))
    for file, text in (theirs, "build = 1"), (same, "build = 1"), (other, "build = 2"):
        file.write_text(text)
    plan = Plan.of(Run(name="run"), Config(model=f"{theirs}:build"))
    assert plan.settings == {"model": hashed(f"{same}:build")}
    assert plan.config([f"{other}:build", f"{same}:build"], {}).model == f"{same}:build"
    for code in [], [f"{other}:build"], [f"{same}:another"]:
        with pytest.raises(fedco.UserError, match=r"--code FILE\.py:build"):
            plan.config(code, {})


def test_keys_and_certificates_are_never_overwritten_or_mixed_up(network, tmp_path):
    made = network("ab")
    for mistake, message in [
        (lambda: trust.Federation.create(made.federation.folder), "exists already"),
        (lambda: trust.request("a", tmp_path / "a"), "exists already"),
        (lambda: trust.request("../a", tmp_path), "cannot be called"),
        (lambda: trust.request("server", tmp_path), "cannot be called"),
        (lambda: made.federation.admit(made.certificates["a"]), "not a request"),
        (lambda: made.federation.revoke("../coordinator"), "Unknown site"),
        (lambda: trust.Credentials.read(made.certificates["a"], tmp_path / "b/b.key"), "not the key"),
    ]:
        with pytest.raises(fedco.UserError, match=message):
            mistake()
    assert {file.name for file in made.federation.folder.rglob("*.key")} == {"authority.key", "coordinator.key"}


def test_a_site_counts_no_values_of_a_column_that_it_offered_as_numbers(tmp_path):
    holding = Holding(write_hospitals(tmp_path)["bern"], Config(), Listener())
    for name in "age", "patient_id":
        column = Column(name=name, holds="categories", categories=["50", "P00001"])
        probe = Agreement(sites=["bern"], names=holding.offer.model_copy(update={"columns": [column]}))
        with pytest.raises(fedco.UserError, match=f"uses the column '{name}'"):
            holding.tally(probe, Config(), 0)


def test_classes_that_are_named_in_two_ways_stop_the_run():
    def agree(*lists, **settings):
        offers = {str(site): Offer(kind="arrays", classes=own, shape=[2]) for site, own in enumerate(lists)}
        notes = []
        return on_names(offers, Config(**settings), notes.append).names.classes, notes

    with pytest.raises(fedco.UserError, match="'0', '1', and others only 'no', 'yes'"):
        agree(["0", "1"], ["no", "yes"], ["0", "1"], ["no", "yes"])
    assert agree(["0", "1"], ["2", "3"], disjoint_classes=True)[0] == ["0", "1", "2", "3"]
    classes, notes = agree(["ill", "well"], ["Ill", "well"], ["ill", "well"], ["sick", "well"])
    assert classes == ["ill", "sick", "well"] and "alone has the class 'sick'" in notes[0]
