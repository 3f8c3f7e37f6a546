//! `/status` and `/readyz` judge each port that is configured.

use super::*;

#[test]
fn a_feed_is_receiving_only_while_every_port_is() {
    let Some(mut fleet) = Fleet::recording("eth0", Capture::Rings) else { return };
    let ports = |site: &Site| [0, 1].map(|nth| site.status()["ports"][nth]["receiving"] == true);
    let why_not = |site: &Site| site.network.enter(|| http(METRICS, "GET /readyz", "").1);
    let mut refdata = Numbered::to(0, 100);
    refdata.dst.set_port(40001);
    assert!(fleet.sites[0].is_ready(), "a publisher gets time to be heard");

    fleet.sites[0].send(&refdata.frame());
    wait_until("refdata is heard", || ports(&fleet.sites[0]) == [false, true]);
    assert_eq!(fleet.sites[0].status()["receiving"], false);
    assert!(why_not(&fleet.sites[0]).contains("hears nothing on its mktdata port, 40000"));

    // The second site hears refdata only once.
    fleet.send(1);
    wait_until("mktdata is heard", || ports(&fleet.sites[1]) == [true, false]);
    assert_eq!(fleet.sites[1].status()["receiving"], false);
    fleet.sites[1].send(&refdata.frame());
    wait_until("refdata is overdue", || {
        fleet.send(1);
        fleet.sites[0].send(&refdata.frame());
        pause(100);
        why_not(&fleet.sites[1]).contains("hears nothing on its refdata port, 40001")
    });
    let [whole, half] = &fleet.sites;
    assert!(whole.is_ready() && whole.status()["receiving"] == true && ports(whole) == [true; 2]);
    assert!(!half.is_ready() && half.status()["receiving"] == false);
    assert_eq!(half.metric("port_receiving", "refdata"), 0.0);
}
