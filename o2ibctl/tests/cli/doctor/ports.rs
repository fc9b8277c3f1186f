// SPDX-License-Identifier: GPL-2.0

//! A port's counters, rate and flow control.

use super::{finds, finds_nothing, PARAMETERS};
use crate::site::{Site, DEBUGFS, INTERFACE};

const EDR: &str = "100 Gb/sec (4X EDR)";

/// Adds `mlx5_N`, whose interface is `ibN`, and returns its port's directory.
pub fn add_port(site: &Site, index: u8, link_layer: &str, rate: &str) -> String {
    let adapter = format!("sys/class/infiniband/mlx5_{index}");
    let (port, netdev) = (format!("{adapter}/ports/1"), format!("ib{index}"));
    let gid = format!("fe80:0000:0000:0000:0002:c903:0000:000{index}");
    let address = format!("00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:0{index}");
    site.put(&format!("sys/class/net/{netdev}/address"), &address);
    site.put(&format!("{adapter}/board_id"), "MT_1\n");
    for (name, text) in [
        ("link_layer", link_layer),
        ("rate", rate),
        ("state", "4: ACTIVE"),
        ("gids/0", &gid),
        ("gid_attrs/ndevs/0", &netdev),
    ] {
        site.put(&format!("{port}/{name}"), &format!("{text}\n"));
    }
    port
}

fn with_port(link_layer: &str, rate: &str) -> Site {
    let site = Site::new(1, &[]);
    add_port(&site, 0, link_layer, rate);
    site
}

#[test]
fn old_damage_on_a_link_in_use_is_a_notice_and_old_retransmissions_are_nothing() {
    let site = Site::new(1, &[]);
    for index in [0, 1] {
        let port = add_port(&site, index, "Ethernet", EDR);
        site.put(&format!("{port}/hw_counters/rcvd_seq_err"), "7\n");
        site.put(&format!("{port}/counters/link_downed"), "0\n");
    }
    site.put("sys/class/net/ib1/statistics/rx_crc_errors", "7\n");
    finds_nothing(&site);
    site.put("sys/class/net/ib0/statistics/rx_crc_errors", "7\n");
    finds(&site, 0, "mlx5_0 port 1 has counted rx_crc_errors\n");
}

#[test]
fn a_report_remembers_a_steady_rise_but_not_the_single_one_of_an_old_release() {
    let remedy = "reseat or replace the cable, and check the switch's port";
    for (verb, status, phrase) in [
        ("keeps counting", 1, "keeps counting symbol_error"),
        ("is counting", 0, "has counted symbol_error"),
    ] {
        let site = Site::new(1, &[]);
        let port = add_port(&site, 0, "InfiniBand", EDR);
        site.put(&format!("{port}/counters/symbol_error"), "7\n");
        let problem = format!("mlx5_0 port 1 {verb} symbol_error");
        let saved = serde_json::json!([
            {"severity": "warning", "check": "counters", "problem": problem, "remedy": remedy}
        ]);
        site.put("doctor.json", &saved.to_string());
        site.put("time", "2027-01-01T00:00:00Z");
        finds(&site, status, phrase);
    }
}

#[test]
fn an_infiniband_link_is_held_against_its_own_best() {
    let portinfo = |active: &str| {
        format!(
            "LinkWidthEnabled:................1X or 4X\nLinkSpeedActive:.................10.0 Gbps\n\
             LinkSpeedEnabled:................2.5 Gbps or 5.0 Gbps or 10.0 Gbps\n\
             LinkSpeedExtActive:..............{active}\n\
             LinkSpeedExtEnabled:.............14.0625 Gbps or 25.78125 Gbps\n"
        )
    };
    let with = |rate, active| {
        let site = with_port("InfiniBand", rate);
        site.put("commands/portinfo-mlx5_0-1", &portinfo(active));
        site
    };
    finds_nothing(&with(EDR, "25.78125 Gbps"));
    finds(&with("25 Gb/sec (1X EDR)", "25.78125 Gbps"), 1, "one lane");
    for (rate, active) in [
        ("50 Gb/sec (2X EDR)", "25.78125 Gbps"),
        ("56 Gb/sec (4X FDR)", "14.0625 Gbps"),
        ("40 Gb/sec (4X QDR)", "No Extended Speed"),
    ] {
        finds(&with(rate, active), 0, &format!("faster than {rate}"));
    }
}

#[test]
fn an_ethernet_link_is_held_against_what_both_ends_offer() {
    let modes = "25000baseCR/Full\n\t                        100000baseCR4/Full";
    let with = |speed: &str, partner: &str| {
        let site = with_port("Ethernet", "25 Gb/sec (1X EDR)");
        let settings = format!(
            "Settings for ib0:\n\tSupported link modes:   {modes}\n\tSupported pause frame use: No\n\
             \tAdvertised link modes:  {modes}\n\tLink partner advertised link modes:  {partner}\n\
             \tSpeed: {speed}\n\tDuplex: Full\n"
        );
        site.put("commands/ethtool-ib0", &settings);
        site
    };
    finds_nothing(&with("100000Mb/s", modes));
    finds_nothing(&with("Unknown!", modes));
    finds(
        &with("25000Mb/s", modes),
        1,
        "25 Gb/s, but both ends offer 100",
    );
    finds(&with("25000Mb/s", "Not reported"), 0, "adapter can do 100");
}

#[test]
fn a_rail_is_held_against_the_others_of_its_net() {
    let site = with_port("InfiniBand", EDR);
    add_port(&site, 1, "InfiniBand", "56 Gb/sec (4X FDR)");
    let put = |nid| {
        let second = INTERFACE
            .replace("1@o2ib,", nid)
            .replace("mlx5_0", "mlx5_1");
        let both = INTERFACE.to_owned() + second.trim_start_matches("interfaces:");
        site.put(&format!("{DEBUGFS}/interfaces"), &both);
    };
    put("2@o2ib1,");
    finds_nothing(&site);
    put("2@o2ib,");
    finds(&site, 1, "mlx5_1 port 1 runs at 56 Gb/s, but mlx5_0 port 1");
    site.put("sys/class/infiniband/mlx5_1/board_id", "MT_2\n");
    finds(&site, 0, "mlx5_1 port 1 runs at 56 Gb/s, but mlx5_0 port 1");
}

#[test]
fn a_site_can_say_what_rate_its_nodes_have() {
    let site = with_port("InfiniBand", EDR);
    assert_eq!(site.run("doctor --link-rate 100").out, "no findings\n");
    let ran = site.run("doctor --link-rate 200");
    assert_eq!(ran.status, 1);
    assert!(ran.out.contains("100 Gb/s, but 200 are expected"));
}

#[test]
fn a_pcie_link_matters_if_it_is_slower_than_the_port() {
    let site = with_port("InfiniBand", EDR);
    let put =
        |name: &str, text| site.put(&format!("sys/class/infiniband/mlx5_0/device/{name}"), text);
    put("max_link_speed", "16.0 GT/s PCIe\n");
    put("max_link_width", "16\n");
    put("current_link_speed", "8.0 GT/s PCIe\n");
    put("current_link_width", "16\n");
    finds_nothing(&site);
    put("current_link_width", "4\n");
    finds(&site, 0, "at 8 GT/s x4 of 16 GT/s x16");
}

#[test]
fn roce_needs_flow_control_for_its_own_priority() {
    let site = with_port("Ethernet", EDR);
    let pause = |is| format!("Pause parameters for ib0:\nRX:\t\t{is}\nTX:\t\t{is}\n");
    site.put("commands/dcb-pfc-ib0", "prio-pfc 0:off 1:off 3:off\n");
    site.put("commands/ethtool-pause-ib0", &pause("on"));
    finds_nothing(&site);
    site.put("commands/ethtool-pause-ib0", &pause("off"));
    finds(&site, 0, "neither priority flow control nor global pause");

    site.put("commands/dcb-pfc-ib0", "prio-pfc 0:off 1:off 3:on\n");
    site.put("commands/dcb-app-ib0", "dscp-prio 8:1 26:3\n");
    for tos in ["-1", "106"] {
        site.put(&format!("{PARAMETERS}/tos"), tos);
        finds_nothing(&site);
    }
    site.put(&format!("{PARAMETERS}/tos"), "32");
    finds(&site, 0, "tos 32 has priority 1");
}
