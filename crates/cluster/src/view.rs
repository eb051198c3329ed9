//! A node's copy of what the master knows.

use std::sync::Arc;

use albireo_types::DataspaceId;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::dataspace::DataspaceInfo;
use crate::group::{Issued, News, Roster};
use crate::membership::Memory;
use crate::routes::{Route, RouteTable};
use crate::shared_map::SharedMap;

#[derive(Default)]
pub(crate) struct View {
    pub routes: ArcSwap<RouteTable>,
    pub roster: ArcSwap<Roster>,
    /// Signalled, to one waiter, when news is taken in.
    pub changed: Notify,
    /// Also held while `routes` or `roster` is replaced.
    rest: Mutex<Rest>,
}

#[derive(Clone, Default)]
pub(crate) struct Rest {
    /// How far the master's log is reflected.
    pub index: u64,
    /// They are not remembered across a restart.
    has_routes: bool,
    pub issued: Issued,
    /// A limit on timestamps from before the restart.
    pub recalled_limit: u64,
    pub dataspaces: SharedMap<DataspaceId, DataspaceInfo>,
    /// Rises whenever the roster or the dataspaces change.
    pub edition: u64,
}

impl Rest {
    /// What to ask for news with.
    pub fn known_index(&self) -> Option<u64> {
        self.has_routes.then_some(self.index)
    }
}

impl View {
    pub fn recall(&self, memory: Memory) {
        let dataspaces = memory.dataspaces.into_iter();
        *self.rest.lock() = Rest {
            index: memory.index,
            issued: Issued {
                timestamp_limit: 0,
                ..memory.issued
            },
            recalled_limit: memory.issued.timestamp_limit,
            dataspaces: dataspaces.map(|info| (info.id, info)).collect(),
            ..Rest::default()
        };
        self.roster.store(memory.roster);
    }

    pub fn rest(&self) -> Rest {
        self.rest.lock().clone()
    }

    /// Takes in news that was asked for with this view's index. Returns whether the roster changed.
    pub fn take_in(&self, news: News) -> bool {
        let mut rest = self.rest.lock();
        if news.index < rest.index + u64::from(rest.has_routes) {
            return false;
        }
        (rest.index, rest.has_routes) = (news.index, true);
        rest.issued = rest.issued.max(news.issued);
        self.changed.notify_one();
        let mut routes = RouteTable::clone(&self.routes.load());
        if news.is_complete {
            (routes, rest.dataspaces) = Default::default();
        }
        let created = news.created.iter().map(|info| info.id);
        for dataspace in news.dropped.iter().copied().chain(created) {
            routes.remove_dataspace(dataspace);
            rest.dataspaces.remove(&dataspace);
            rest.edition += 1;
        }
        for info in news.created {
            rest.dataspaces.insert(info.id, info);
        }
        routes.extend(news.first_routes);
        for route in news.changed_routes {
            routes.learn(route);
        }
        self.routes.store(Arc::new(routes));

        let roster = news.roster.filter(|roster| *roster != *self.roster.load());
        rest.edition += u64::from(roster.is_some());
        roster.map(|roster| self.roster.store(roster)).is_some()
    }

    /// Takes in a route that a replica has told of.
    pub fn learn(&self, route: Route) {
        let _rest = self.rest.lock();
        let mut routes = RouteTable::clone(&self.routes.load());
        if routes.learn(Arc::new(route)) {
            self.routes.store(Arc::new(routes));
        }
    }
}
