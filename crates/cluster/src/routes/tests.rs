use std::hint::black_box;
use std::time::Instant;

use albireo_storage::Bounds;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const DATASPACE: DataspaceId = DataspaceId(2);

fn whole(id: u64, dataspace: DataspaceId) -> Descriptor {
    Descriptor {
        id: ShardId(id),
        bounds: Bounds::whole(dataspace),
        epoch: 1,
        is_exclusive: false,
    }
}

fn route(descriptor: &Descriptor) -> Arc<Route> {
    let voters = [1, 2, 3].map(StoreId).into();
    Arc::new(Route::new(descriptor.clone(), voters, Vec::new(), 1))
}

#[test]
fn news_in_any_order_leaves_no_gap_and_ends_at_the_truth() {
    for seed in 0..100 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut truth = vec![whole(1, DATASPACE)];
        let mut table = RouteTable::default();
        let first = [
            whole(900, DataspaceId(1)),
            truth[0].clone(),
            whole(901, DataspaceId(3)),
        ];
        table.extend(first.iter().map(route));

        let mut news = Vec::new();
        for child in (2..40).map(ShardId) {
            let at = random.random_range(0..truth.len());
            // Many agree in their first bytes, or differ only in length.
            let mut key = vec![random.random_range(0..2); random.random_range(0..16)];
            key.push(random.random_range(0..3));
            if random.random_bool(0.3) && at + 1 < truth.len() {
                let right = truth.remove(at + 1);
                truth[at] = truth[at].merge(&right).unwrap();
            } else if let Some((left, right)) = truth[at].split(&key, child) {
                news.push(right.clone());
                truth.splice(at..=at, [left, right]);
            }
            news.push(truth[at].clone());
        }
        news.shuffle(&mut random);
        for descriptor in &news {
            table.learn(route(descriptor));
            let routes = table.overlapping(DATASPACE, &KeyRange::ALL);
            assert!(
                routes[0].range().start.is_empty() && routes.last().unwrap().range().end.is_none()
            );
            let mut pairs = routes.iter().tuple_windows();
            assert!(pairs.all(|(left, right)| left.descriptor.precedes(&right.descriptor)));
        }

        let routes = table.overlapping(DATASPACE, &KeyRange::ALL);
        assert!(
            routes.iter().map(|route| &route.descriptor).eq(&truth),
            "seed {seed}"
        );
        assert_eq!(table.shards().count(), truth.len() + 2);
        for shard in &truth {
            assert!(!table.get(shard.id).unwrap().is_partial);
            let found = table.locate(DATASPACE, &shard.bounds.range.start);
            assert_eq!(found.unwrap().descriptor, *shard);
            assert_eq!(table.overlapping(DATASPACE, &shard.bounds.range).len(), 1);
        }
        table.remove_dataspace(DATASPACE);
        assert!(table.locate(DATASPACE, b"key").is_none() && !table.learn(route(&truth[0])));
        assert!(table.overlapping(DATASPACE, &KeyRange::ALL).is_empty());
    }
}

#[test]
fn callers_that_give_up_on_one_store_together_skip_no_other() {
    let route = route(&whole(1, DATASPACE));
    route.pass_over(StoreId(1));
    route.pass_over(StoreId(1));
    assert_eq!(route.leader(), StoreId(2));
    for last in [3, 9].map(StoreId) {
        route.set_leader(last);
        route.pass_over(last);
        assert_eq!(route.leader(), StoreId(1));
    }
}

#[test]
#[ignore = "prints timings, which mean something only in an optimized build"]
fn time_routing_on_100_000_shards() {
    let mut random = StdRng::seed_from_u64(0);
    let mut table = RouteTable::default();
    table.extend([route(&whole(1, DATASPACE))]);
    let mut key = || random.random::<u64>().to_be_bytes();

    let start = Instant::now();
    for child in (2..=100_000).map(ShardId) {
        // As for a reader that holds the last version, so that every change has to copy.
        let (key, earlier) = (key(), table.clone());
        let parent = &earlier.locate(DATASPACE, &key).unwrap().descriptor;
        let (left, right) = parent.split(&key, child).unwrap();
        assert!(table.learn(route(&left)) && table.learn(route(&right)));
    }
    println!("learning a split: {:?}", start.elapsed() / 100_000);

    let keys = (0..1_000_000).map(|_| key()).collect_vec();
    for (name, distinct) in [("at random", keys.len()), ("among 100 keys", 100)] {
        let start = Instant::now();
        for key in keys[..distinct].iter().cycle().take(1_000_000) {
            black_box(table.locate(DATASPACE, key).map(|route| route.leader()));
        }
        println!("locating a key, {name}: {:?}", start.elapsed() / 1_000_000);
    }

    let start = Instant::now();
    let bytes = postcard::to_stdvec(&table).unwrap();
    let copy: RouteTable = postcard::from_bytes(&bytes).unwrap();
    assert_eq!(copy.len(), 100_000);
    println!(
        "sending the whole table: {} bytes, {:?}",
        bytes.len(),
        start.elapsed()
    );
}
