//! Routing keys, ranges and slices agree with one another on every small key.

use albireo_types::{DataspaceId, StorageId};

use crate::*;

/// Every key of up to two bytes that sort first, second or last.
fn small_keys() -> Vec<Vec<u8>> {
    let bytes = [0, 1, 0xff];
    let pairs = bytes
        .iter()
        .flat_map(|&first| bytes.map(|second| vec![first, second]));
    [vec![]]
        .into_iter()
        .chain(bytes.map(|byte| vec![byte]))
        .chain(pairs)
        .collect()
}

fn ranges_between(keys: &[Vec<u8>]) -> Vec<KeyRange> {
    let ends = || keys.iter().cloned().map(Some).chain([None]);
    let from = |start: &Vec<u8>| {
        let start = start.clone();
        ends().map(move |end| KeyRange {
            start: start.clone(),
            end,
        })
    };
    keys.iter().flat_map(from).collect()
}

fn space_in(dataspace: u32, storage: u64, kind: KeyspaceKind) -> Keyspace {
    Keyspace {
        dataspace: DataspaceId(dataspace),
        storage: StorageId(storage),
        kind,
    }
}

fn routed_spaces() -> Vec<Keyspace> {
    [(0, 0xfe), (0, 0xff), (0, 0x100), (3, 0xff)]
        .map(|(dataspace, storage)| space_in(dataspace, storage, KeyspaceKind::Rows))
        .to_vec()
}

#[test]
fn a_slice_has_exactly_the_keys_that_the_bounds_contain() {
    let (keys, spaces) = (small_keys(), routed_spaces());
    // Bounds can also fall inside a storage id.
    let mut edges = vec![vec![0; 7], vec![0, 0, 0, 0, 0, 0, 1]];
    for space in &spaces[1..] {
        edges.extend(keys.iter().map(|key| space.routing_key(key).into_vec()));
    }
    for range in ranges_between(&edges) {
        for dataspace in [DataspaceId(0), DataspaceId(3)] {
            let bounds = Bounds {
                dataspace,
                range: range.clone(),
            };
            for &space in &spaces {
                let slice = bounds.slice(space);
                assert!(slice.as_ref().is_none_or(|slice| !slice.is_empty()));
                for key in &keys {
                    let is_in_slice = slice.as_ref().is_some_and(|slice| slice.contains(key));
                    assert_eq!(
                        is_in_slice,
                        bounds.contains(space, key),
                        "{bounds:?} {space:?} {key:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_routing_range_has_exactly_the_routing_keys_of_its_range() {
    let (keys, spaces) = (small_keys(), routed_spaces());
    for range in ranges_between(&keys) {
        for space in &spaces {
            let routing = space.routing_range(&range);
            for other in spaces
                .iter()
                .filter(|other| other.dataspace == space.dataspace)
            {
                for key in &keys {
                    let expected = other == space && range.contains(key);
                    assert_eq!(routing.contains(&other.routing_key(key)), expected);
                }
            }
        }
    }
}

#[test]
fn a_local_index_entry_goes_with_its_row() {
    let rows = space_in(3, 1, KeyspaceKind::Rows);
    let index = space_in(3, 2, KeyspaceKind::LocalIndex);
    let keys = small_keys();
    for range in ranges_between(&keys) {
        let bounds = Bounds {
            dataspace: rows.dataspace,
            range,
        };
        assert_eq!(bounds.slice(index), Some(KeyRange::ALL));
        for key in &keys {
            let mut entry = b"indexed value".to_vec();
            append_routing(&mut entry, key);
            assert_eq!(bounds.contains(index, &entry), bounds.contains(rows, key));
        }
    }
    assert_eq!(Bounds::whole(DataspaceId(4)).slice(index), None);
    assert!(!Bounds::whole(DataspaceId(4)).overlaps(&Bounds::whole(DataspaceId(3))));
    // Keys that were not made by `append_routing` still route somewhere.
    assert!(index.routing_key(&[7]).is_empty());
    assert_eq!(index.routing_key(&[7, 0, 9]).as_slice(), [7]);
}
