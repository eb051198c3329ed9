//! Which shard holds a key.

use albireo_types::{DataspaceId, NodeId, ShardId};
use serde::{Deserialize, Serialize};

/// A shard: a contiguous slice of a dataspace, and the nodes that hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub shard: ShardId,
    pub dataspace: DataspaceId,
    pub start: Vec<u8>,
    /// Exclusive; `None` is the end of the dataspace.
    pub end: Option<Vec<u8>>,
    pub replicas: Vec<NodeId>,
}

/// All shards, ordered by dataspace and start. Those of one dataspace cover it without gaps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RouteTable {
    version: u64,
    routes: Vec<Route>,
}

impl RouteTable {
    /// Rises with every change.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn shards(&self) -> &[Route] {
        &self.routes
    }

    pub fn locate(&self, dataspace: DataspaceId, key: &[u8]) -> Option<&Route> {
        let before = self.routes[..self.position_after(dataspace, key)].last();
        before.filter(|route| route.dataspace == dataspace)
    }

    fn position_after(&self, dataspace: DataspaceId, key: &[u8]) -> usize {
        self.routes
            .partition_point(|route| (route.dataspace, &route.start[..]) <= (dataspace, key))
    }

    pub(crate) fn insert(&mut self, route: Route) {
        let position = self.position_after(route.dataspace, &route.start);
        self.routes.insert(position, route);
        self.version += 1;
    }
}
