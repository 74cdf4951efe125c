//! The controllers that there are, and the order in which each caller is to try them.

use stoker_model::digest;
use stoker_store::{Controller, Listed};

#[derive(Clone, Debug, PartialEq)]
pub struct Roster {
    pub own: Controller,
    pub controllers: Vec<Listed>,
    /// The latest term of the lease that this controller knows of.
    pub term: i64,
    /// That of the operator `admin`, once it has been read. When it changes, `admin.toml` must.
    pub admin_id: Option<String>,
}

impl Roster {
    pub fn alone(own: Controller) -> Self {
        Self {
            controllers: vec![Listed { controller: own.clone(), alive: true, is_leader: true }],
            own,
            term: 0,
            admin_id: None,
        }
    }

    /// Every advertised address. Each caller has an order of its own, so callers spread evenly, and a controller that
    /// comes or goes moves only its own share of them.
    pub fn addresses_for(&self, caller: &str) -> Vec<String> {
        let mut controllers = Vec::from_iter(&self.controllers);
        controllers
            .sort_by_cached_key(|listed| (!listed.alive, digest::of(format!("{caller} {}", listed.controller.name()))));
        distinct(controllers.into_iter().flat_map(|listed| &listed.controller.addresses))
    }

    /// This controller's own first.
    pub fn addresses(&self) -> Vec<String> {
        distinct(
            self.own.addresses.iter().chain(self.controllers.iter().flat_map(|listed| &listed.controller.addresses)),
        )
    }

    /// The running controllers that would turn a certificate of that authority away.
    pub fn others_unaware_of(&self, authority: &str) -> impl Iterator<Item = &Controller> {
        let running = self.controllers.iter().filter(|listed| listed.alive).map(|listed| &listed.controller);
        running.filter(move |other| other.authority != authority && other.name() != self.own.name())
    }

    /// All at which another controller may be.
    pub fn others(&self) -> Vec<String> {
        let others =
            self.controllers.iter().map(|listed| &listed.controller).filter(|other| other.name() != self.own.name());
        distinct(others.flat_map(|other| other.direct.iter().chain(&other.addresses)))
    }
}

fn distinct<'a>(addresses: impl Iterator<Item = &'a String>) -> Vec<String> {
    indexmap::IndexSet::<_>::from_iter(addresses).into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_spread_evenly_and_a_lost_controller_moves_only_its_own() {
        let controller =
            |name: &str| Controller { addresses: vec![name.into(), "shared".into()], ..Controller::default() };
        let controllers =
            ["a", "b", "c"].map(|name| Listed { controller: controller(name), alive: true, is_leader: false }).into();
        let mut roster = Roster { controllers, ..Roster::alone(controller("b")) };
        let firsts =
            |roster: &Roster| Vec::from_iter((0..3000).map(|node| roster.addresses_for(&format!("n{node}")).remove(0)));
        let before = firsts(&roster);
        assert!(
            ["a", "b", "c"]
                .iter()
                .all(|name| (900..1100).contains(&before.iter().filter(|first| first == name).count()))
        );
        roster.controllers[2].alive = false;
        assert!(
            before
                .iter()
                .zip(firsts(&roster))
                .all(|(before, after)| after != "c" && (*before == after || before == "c"))
        );
        assert_eq!(
            (roster.addresses_for("n1").len(), roster.addresses()),
            (4, ["b", "shared", "a", "c"].map(String::from).into())
        );
    }
}
