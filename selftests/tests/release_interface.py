# SPDX-License-Identifier: GPL-2.0
"""Nothing that the release offered its users is removed, renamed or retyped."""

import re

import monitoring
from bed import NO_GUESTS, TOP, host, test
from install import checkout, put
from peer import Type, face
from released import RECORD, commands, missing, on_both_builds, require_kept, running


@on_both_builds
def module(bed, build):
    """Every released parameter, debugfs field, metric and tracepoint is there, unchanged."""
    file = build(bed)
    node, peer = face(bed, file)

    # Some fields are shown only after a failure, a success, or while a transfer waits.
    peer.stop_listening()
    assert node.put(peer.nid, 1).failed
    link = peer.dial()
    assert link.put(9000) == 9000
    traffic = node.send(peer.nid, "put", 9000)
    request = link.take(Type.PUT_REQ)
    fields = running.debugfs(node)
    link.answer(request)
    traffic.wait().check()

    found = {
        "parameters": running.parameters(node, file or node.guest.module()),
        "debugfs": fields,
        "metrics": running.metrics(node),
        "tracepoints": running.tracepoints(node),
    }
    require_kept(found)
    if file:
        # The record leaves out nothing but the fixture's own parameter.
        assert list(missing(found, RECORD)) == ["/parameters/standin_cpts is gone"]


@test(topology=NO_GUESTS)
def make_and_scripts(_bed):
    """Every released make target and variable, and every script and flag, is still taken."""
    require_kept(
        {
            "targets": commands.targets(TOP, RECORD["targets"]),
            "script_variables": commands.script_variables(TOP),
            "bed_variables": commands.bed_variables(TOP),
            "scripts": commands.script_words(TOP, RECORD["scripts"]),
            "bed_commands": commands.bed_commands(TOP),
            "linters": commands.linters(TOP),
        }
    )


@test(topology=NO_GUESTS, timeout=900)
def hardware_check_flags(_bed):
    """`o2ibctl check` takes every flag of the script that it replaces."""
    usage = host(monitoring.program(), "check", "--help")
    assert set(RECORD["scripts"]["scripts/hardware-check"]) <= set(re.findall(r"--[\w-]+", usage))


@test(topology=NO_GUESTS)
def losses_are_noticed(bed):
    """An addition passes; a removal, a new name or a new default does not."""
    promised = {"a": {"b": "int 444 8"}, "c": ["d"]}
    assert not list(missing(promised, {"a": {"b": "int 444 8", "e": ""}, "c": ["f", "d"], "g": []}))
    assert list(missing(promised, {"a": {"b": "int 444 9"}, "c": ["e"]})) == [
        "/a/b was 'int 444 8', and is 'int 444 9'",
        "/c/d is gone",
    ]

    top = checkout(bed)
    put(top / "Makefile", ".PHONY: kept emptied\nkept:\n\techo $(OLD) $(RENAMED)\n")
    wanted = {"kept": ["OLD", "NAME"], "emptied": [], "removed": []}
    assert commands.targets(top, wanted) == {"kept": ["OLD"]}

    # Its usage text still has the flag.
    script = top / "scripts/stock-kernel"
    put(script, script.read_text().replace("--update)", "--refresh)"))
    (top / "scripts/cargo").unlink()
    lost = set(missing(RECORD["scripts"], commands.script_words(top, RECORD["scripts"])))
    assert {"/scripts/cargo is gone", "/scripts/stock-kernel/--update is gone"} <= lost
