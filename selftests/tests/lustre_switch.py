# SPDX-License-Identifier: GPL-2.0
"""`o2ibctl switch` over real LNet: what it keeps, what it refuses, and how it fails.

lustre_swap has the plain case of a client and a server, and o2ibctl/tests/switch has mock commands.
"""

import signal

from bed import RAILS, ROUTER, Bed, Driver, Guest, parallel, test, wait_for
from bed.channel import Job
from lustre import Node, filesystem, start
from lustre.network import add_dummy
from lustre.routing import PROMPT_ROUTER
from lustre.switch import Files, Messages, Switch, load
from strict import Adapter

from ._lustre import routed

SWITCH = {"lustre": True, "kernel": "plain", "timeout": 1800}
DRIVERS = {"from-c": "c", "from-rust": "rust"}
TUNED = "--peer-credits 32 --credits 1024 --peer-buffer-credits 64 --peer-timeout 100"
PEERS = 10
STATE = "/run/o2ibctl-switch"
# Wraps lnetctl, rmmod and insmod, and runs $action before the Nth command that changes the node.
WRAPPER = f"""#!/bin/sh
PATH=${{PATH#*:}}
case "$*" in
*show* | ping*) ;;
*) if [ -e {STATE}/unfinished.json ]; then
        . /run/faults/plan
        echo "count=$((count - 1))" >>/run/faults/plan
        [ $count != 1 ] || eval "$action"
    fi ;;
esac
exec "${{0##*/}}" "$@"
"""
WRAPPED = "PATH=/run/faults:$PATH "


@test(**SWITCH, cpus=2, memory=2048)
def keeps_every_setting(bed: Bed) -> None:
    """Three o2ib nets with their own tunables, a tcp net, routes, peers, policies and buffers."""
    node = Node(bed[0], "c")
    guest = node.guest
    options = "peer_credits_hiw=20 concurrent_sends=24 ntx=1024 fmr_pool_size=768 nscheds=1"
    node.load(options, lnet=PROMPT_ROUTER, libcfs="cpu_npartitions=2")
    node.set_parameter("keepalive", 33)
    for rail in 1, 2:
        add_dummy(guest, f"ib{rail}", f"10.9.{rail}.1", f"rxe1{rail}")
    # Beside a tcp net, lnetctl would otherwise run a script that only packages install.
    add = "net add --skip-mr-route-setup --net"
    node.lnetctl(f"{add} tcp --if eth0")
    # The lnetctl of 2.16 crashes after it has added the interface.
    node.lnetctl(f"{add} o2ib --if eth0 {TUNED} --cpt [1]", check=False)
    node.lnetctl(f"{add} o2ib --if ib1 --conns-per-peer 3")
    node.lnetctl(f"{add} o2ib1 --if ib2" + " --tos 106" * node.since("2.16"))
    node.lnetctl(f"{add} o2ib2 --if eth0 --peer-credits 16")
    for command in (
        "set routing 1",
        "set small_buffers 5000",
        "udsp add --src o2ib1 --priority 1",
        "peer add --prim_nid 10.0.8.1@tcp --nid 10.0.8.1@o2ib",
        "peer add --prim_nid 10.0.8.2@o2ib --non_mr",
        "peer add --prim_nid 10.0.8.3@o2ib --nid 10.0.8.3@tcp --lock_prim",
        "route add --net o2ib7 --gateway 10.0.8.4@o2ib --hop-count 2 --priority 5",
        "route add --net o2ib7 --gateway 10.0.8.5@o2ib2",
        "route add --net tcp7 --gateway 10.0.8.1@tcp",
    ):
        node.lnetctl(command)
    addresses = (f"10.0.{100 + peer // 200}.{1 + peer % 200}" for peer in range(PEERS))
    lines = (f"peer add --prim_nid {each}@o2ib --nid {each}@o2ib2\n" for each in addresses)
    node.lnetctl("", stdin="".join(lines))

    wait_for(lambda: "enable: 1" in node.lnetctl("routing show").out, "forwarding to start")

    switch = Switch(node)
    assert (len(switch.before["peers"]), len(switch.before["routes"])) == (PEERS + 3, 3)
    assert "nbuffers: 2500" in switch.before["routing"] and "o2ib1" in switch.before["udsp"]
    assert switch.before["nis"][2]["CPT"] == "[1]"
    plan = guest.sh(switch.command("--dry-run"))
    assert "net del --net o2ib2" in plan and "net del --net tcp" not in plan
    switch.check()
    for _ in range(2):
        bed.note(f"to {switch.other}: net down {switch.run()['down_seconds']:.2f} s")
    node.lnetctl("set routing 0")


@test(**SWITCH)
def refusals(bed: Bed) -> None:
    """A module that cannot load, another namespace and an odd name are each found beforehand."""
    node, peer = start(bed, ("rust", "c"))
    guest, switch = node.guest, Switch(node)
    node.ping(peer.nid)
    connections = node.endpoints()

    def refused(phrase: str) -> None:
        assert phrase in guest.run(switch.command(), check=False).err
        assert node.endpoints() == connections

    fitting = switch.modules["c"]
    switch.modules["c"] = "/share/misfit.ko"
    (guest.share / "misfit.ko").write_bytes(
        fitting.read_bytes().replace(b"mod_unload", b"mod_reload")
    )
    refused("the kernel refuses it")
    switch.modules["c"] = fitting

    inside = "ip netns exec site"
    guest.sh(
        f"ip netns add site && {inside} sh -ec 'ip link add ib0 up type dummy; "
        "ip address add 10.9.1.1/24 dev ib0; rdma link add rxe9 type rxe netdev ib0; "
        "lnetctl net add --net o2ib1 --if ib0'"
    )
    refused("another network namespace")
    guest.sh(f"{inside} lnetctl net del --net o2ib1")

    add_dummy(guest, "ib+1", "10.9.2.1", "rxe8")
    node.lnetctl("net add --net o2ib1 --if ib+1")
    refused("cannot be given the name")
    assert "needs root" in guest.run(f"setpriv --reuid 1 {switch.command()}", check=False).err


def on_two_rails(guest: Guest, driver: Driver) -> Node:
    node = Node(guest, driver)
    node.load()
    node.add_net("o2ib", 0, TUNED)
    node.add_net("o2ib1", 1, "--peer-credits 16")
    return node


@test(**SWITCH, topology=RAILS)
def multi_rail_server(bed: Bed) -> None:
    """It goes to ours and back under I/O, and then uses both rails again."""
    client, server = parallel(lambda guest: on_two_rails(guest, "c"), bed)
    work, switch = load(client, server), Switch(server)
    for _ in range(2):
        bed.note(switch.under(work))
        # The client learns of the second rail when the server discovers it. Lustre's first reply
        # makes the server do that, but the exerciser's server starts no message.
        if isinstance(work, Messages):
            server.lnetctl(f"discover {client.nid}")

        def uses_both_rails() -> bool:
            return all(ni["statistics"]["recv_count"] > 20 for ni in server.interfaces().values())

        wait_for(uses_both_rails, "traffic on both rails", 200, 1)
    work.stop()


@test(**SWITCH, topology=RAILS)
def client_of_a_secondary_nid(bed: Bed) -> None:
    """The client knows the server by another NID than the server's first, and must go on so."""
    client, server = parallel(lambda guest: on_two_rails(guest, "rust"), bed)
    filesystem.serve(server)
    server.nid = f"{server.guest.address(1)}@o2ib1"
    work, switch = Files(client, server), Switch(client)
    for _ in range(2):
        bed.note(switch.under(work))
        (peer,) = client.show(f"peer show --nid {server.nid}")["peer"]
        assert (peer["primary nid"], len(peer["peer ni"])) == (server.nid, 2)
    work.stop()


@test(**SWITCH, topology=ROUTER)
def router(bed: Bed) -> None:
    """The only router goes to ours and back under I/O, and then so does the client behind it."""
    client, middle, server = routed(bed, ("c", "c", "c"))
    work = load(client, server)
    for role, switch in ("router", Switch(middle)), ("client", Switch(client)):
        for _ in range(2):
            bed.note(f"{role} {switch.under(work)}")
    work.stop()


@test(**SWITCH, on_request=True)
def tcp_after_o2ib(bed: Bed) -> None:
    """The primary NID stays if tcp is restarted too, and moves only on request."""
    client, server = nodes = start(bed, ("c", "c"))
    for node in nodes:
        node.lnetctl("net add --net tcp --if eth0 --skip-mr-route-setup --peer-credits 12")
    work = load(client, server)
    for role, switch in ("client", Switch(client)), ("server", Switch(server)):
        assert "primary NID would move" in switch.run(status=3)["error"]
        bed.note(f"{role}, with tcp, {switch.under(work, arguments='--restart-tcp')}")
        loopback, o2ib, tcp = switch.before["nis"]
        switch.before["nis"] = [loopback, tcp, o2ib]
        bed.note(f"{role}, new primary, {switch.under(work, arguments='--allow-new-primary')}")
    work.stop()


def faulty(bed: Bed, driver: Driver) -> tuple[Switch, Files | Messages, int]:
    """Return a switch of a busy, tuned client, the work, and the number of steps."""
    client, server = Node(bed[0], driver), *start([bed[1]], ["rust"])
    client.load()
    client.add_net(arguments=TUNED)
    client.lnetctl("peer add --prim_nid 10.0.8.2@o2ib --nid 10.0.8.3@o2ib")
    # A gateway that is also the server, and no router, can make discovery loop for ever.
    client.lnetctl("route add --net o2ib7 --gateway 10.0.9.9@o2ib --hop-count 1")
    client.guest.sh("mkdir -p /run/faults")
    for program in "lnetctl", "rmmod", "insmod":
        client.guest.write(f"/run/faults/{program}", WRAPPER)
    client.guest.sh("chmod +x /run/faults/*")
    work, switch = load(client, server), Switch(client)
    commands = switch.run("--dry-run")["commands"]
    steps = sum("ping" not in command["words"] for command in commands)
    assert steps == 6
    return switch, work, steps


def at_step(switch: Switch, step: int, action: str) -> None:
    switch.node.guest.write("/run/faults/plan", f"count={step} action='{action}'\n")


@test(**SWITCH, cases=DRIVERS)
def failure_at_each_step(bed: Bed, driver: Driver) -> None:
    """Under I/O, each command fails in turn. Then the module refuses a parameter."""
    switch, work, steps = faulty(bed, driver)
    for step in range(1, steps + 1):
        at_step(switch, step, "echo no luck; exit 1")
        report = switch.run(prefix=WRAPPED, status=1)
        assert "no luck" in report["error"]
        bed.note(f"step {step}: net down {report['down_seconds']}, {work.progress():.0f} s more")
    if driver == "c":
        switch.node.options(ko2iblnd="features=many")
        assert "insmod" in switch.run(status=1)["error"]
        work.progress()
    work.stop()


@test(**SWITCH, cases=DRIVERS)
def killed(bed: Bed, driver: Driver) -> None:
    """With the net down: a hang-up, and the death of the command, of its worker, and of both."""
    switch, work, _ = faulty(bed, driver)
    guest = switch.node.guest
    pause = ": >/run/paused; until [ -e /run/go ]; do sleep 0.1; done"

    def paused(step: int) -> Job:
        guest.sh("rm -f /run/paused /run/go")
        at_step(switch, step, pause)
        job = guest.spawn(f"{WRAPPED}exec {switch.command()}")
        guest.sh("until [ -e /run/paused ]; do sleep 0.1; done", 300)
        return job

    def resume() -> None:
        guest.sh(f"touch /run/go && flock {STATE}/lock true", 300)

    for step, number in (2, signal.SIGHUP), (5, signal.SIGKILL):
        job = paused(step)
        assert "another switch" in guest.run(switch.command(), check=False).err
        job.kill(number)
        resume()
        assert job.wait(check=False).status == (130 if number == signal.SIGHUP else 137)
        switch.check()
        work.progress()

    at_step(switch, 3, "kill -KILL $PPID")
    assert "the worker ended early" in switch.run(prefix=WRAPPED, status=1)["error"]
    work.progress()

    job = paused(4)
    guest.sh("kill -KILL $(pgrep -f '^(o2ibctl|ko2iblnd-switch) switch')")
    resume()
    assert "did not finish" in guest.run(switch.command(), check=False).err
    guest.sh("o2ibctl switch --restore", 300)
    switch.check()
    work.progress()
    work.stop()


@test(**SWITCH, adapter="mlx5")
def stuck_in_the_kernel(bed: Bed) -> None:
    """If the adapter hangs in `net del`, the command says so, and the switch is undone later."""
    node, peer = start(bed, ("rust", "rust"))
    guest, switch = node.guest, Switch(node)
    node.ping(peer.nid)
    with Adapter(guest).stuck("destroy_qp"):
        done = guest.run(switch.command("--timeout 20s"), 300, check=False)
        assert done.status == 2 and "is stuck in the kernel" in done.out + done.err, done
    guest.sh(f"flock {STATE}/lock true && test ! -e {STATE}/unfinished.json", 300)
    switch.check()
    node.wait_reachable(peer.nid)
