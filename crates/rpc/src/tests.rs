use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_types::{Error, NodeId, SqlState};
use bytes::{Bytes, BytesMut};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::{CallError, FaultPlan, Identity, Network, Request, frame};

const KEY: &str = "a key";
const FIRST: NodeId = NodeId(1);
const SECOND: NodeId = NodeId(2);

#[derive(Clone, Serialize, Deserialize)]
struct Echo(Bytes);

impl Request for Echo {
    const NAME: &'static str = "test.echo";
    type Reply = (NodeId, Bytes);
}

#[derive(Clone, Serialize, Deserialize)]
struct Knock;

impl Request for Knock {
    const NAME: &'static str = "test.knock";
    const OPEN_TO_STRANGERS: bool = true;
    type Reply = NodeId;
}

fn member(key: &str, cluster: u128, node: NodeId) -> Network {
    let network = Network::on_loopback(key).unwrap();
    network.identify(Identity { cluster, node });
    network.advertise(&network.address().to_string());
    network.serve(|from, Echo(bytes)| async move {
        match &bytes[..] {
            b"fail" => Err(Error::division_by_zero()),
            _ => Ok((from, bytes)),
        }
    });
    network
}

fn introduce(from: &Network, to: &Network) {
    from.set_address(to.node(), &to.address().to_string());
}

fn pair() -> (Network, Network) {
    let (first, second) = (member(KEY, 7, FIRST), member(KEY, 7, SECOND));
    introduce(&first, &second);
    (first, second)
}

async fn echo(
    from: &Network,
    to: NodeId,
    text: &'static str,
) -> Result<(NodeId, Bytes), CallError> {
    from.call(to, &Echo(text.into())).await
}

async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(result) = attempt().await {
            return result;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened");
}

async fn until_reachable(from: &Network, to: NodeId) {
    eventually(async || echo(from, to, "").await.ok()).await;
}

/// Makes `Knock` hang. Each handler sends `true` when it starts and `false` when it is dropped.
fn hang_on_knock(network: &Network) -> mpsc::UnboundedReceiver<bool> {
    struct OnDrop(mpsc::UnboundedSender<bool>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            let _ = self.0.send(false);
        }
    }
    let (sender, receiver) = mpsc::unbounded_channel();
    network.serve(move |_, Knock| {
        let guard = OnDrop(sender.clone());
        async move {
            guard.0.send(true).unwrap();
            std::future::pending().await
        }
    });
    receiver
}

#[tokio::test]
async fn calls_give_replies_and_errors_near_and_far() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    for to in [FIRST, SECOND] {
        assert_eq!(echo(&first, to, "hi").await, Ok((FIRST, "hi".into())));
        let failure = CallError::Failed(Error::division_by_zero());
        assert_eq!(echo(&first, to, "fail").await, Err(failure));
        assert!(matches!(
            first.call(to, &Knock).await,
            Err(CallError::NotSent(_))
        ));
    }
    let large = Bytes::from_iter((0..5_000_000).map(|index| index as u8));
    assert!(first.call(SECOND, &Echo(large.clone())).await.unwrap().1 == large);
    // The second node was never told the first one's address.
    until_reachable(&second, FIRST).await;
}

#[tokio::test]
async fn requests_arrive_in_order_and_share_writes() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    let count = AtomicU64::new(0);
    second.serve(move |_, Knock| {
        std::future::ready(Ok(NodeId(count.fetch_add(1, Ordering::Relaxed))))
    });
    let caller = first.clone();
    let queue = async move {
        (0..1000)
            .map(|_| caller.call(SECOND, &Knock))
            .collect::<Vec<_>>()
    };
    let before = first.counters();
    for (position, call) in (0..).zip(first.runtime().spawn(queue).await.unwrap()) {
        assert_eq!(call.await, Ok(NodeId(position)));
    }
    until_reachable(&first, SECOND).await;
    let after = first.counters();
    assert!((after.messages - before.messages) - (after.writes - before.writes) >= 999);
}

#[tokio::test]
async fn dropping_a_call_drops_its_handler() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    for server in [&first, &second] {
        let mut events = hang_on_knock(server);
        let call = first.call(server.node(), &Knock);
        assert_eq!(events.recv().await, Some(true));
        drop(call);
        assert_eq!(events.recv().await, Some(false));
    }
}

#[tokio::test]
async fn a_silent_peer_fails_calls_and_streams_until_it_is_back() {
    let (first, second) = pair();
    let mut events = hang_on_knock(&second);
    let mut streams = second.accept_streams("test");
    until_reachable(&first, SECOND).await;
    until_reachable(&second, FIRST).await;
    let mut stream = first.open_stream(SECOND, "test").await.unwrap();
    let _other_end = streams.recv().await.unwrap();
    let call = first.call(SECOND, &Knock);
    assert_eq!(events.recv().await, Some(true));

    first.faults().set(FaultPlan {
        blocked: vec![SECOND],
        ..FaultPlan::default()
    });
    assert!(matches!(call.await, Err(CallError::Unanswered(_))));
    assert_eq!(events.recv().await, Some(false));
    assert!(stream.read_u8().await.is_err());
    assert!(matches!(
        echo(&first, SECOND, "").await,
        Err(CallError::NotSent(_))
    ));
    assert!(first.silence(SECOND) >= Duration::from_secs(1));
    until_reachable(&second, FIRST).await;

    first.faults().heal();
    until_reachable(&first, SECOND).await;
}

#[tokio::test]
async fn a_restarted_peer_is_found_at_its_new_address() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    second.stop();
    assert!(echo(&second, FIRST, "").await.is_err());
    eventually(async || echo(&first, SECOND, "").await.err()).await;
    let second = member(KEY, 7, SECOND);
    introduce(&second, &first);
    until_reachable(&first, SECOND).await;
}

#[tokio::test]
async fn outsiders_are_refused_with_the_reason() {
    let first = member(KEY, 7, FIRST);
    first.ban(NodeId(3));
    for (key, cluster, node, state, words) in [
        (
            "another key",
            7,
            SECOND,
            SqlState::INVALID_PASSWORD,
            "different cluster key",
        ),
        (
            KEY,
            8,
            SECOND,
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            "data from another cluster",
        ),
        (
            KEY,
            7,
            NodeId(3),
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            "was removed",
        ),
    ] {
        let outsider = member(key, cluster, node);
        introduce(&outsider, &first);
        let refusal = eventually(async || outsider.refusal(FIRST)).await;
        assert_eq!(refusal.state, state);
        assert!(refusal.message.contains(words), "{refusal}");
        assert!(matches!(
            echo(&outsider, FIRST, "").await,
            Err(CallError::NotSent(_))
        ));
    }
}

#[tokio::test]
async fn a_stranger_may_send_only_what_is_open_to_it() {
    let first = member(KEY, 7, FIRST);
    first.serve(|from, Knock| async move { Ok(from) });
    let address = first.address().to_string();
    let stranger = Network::on_loopback(KEY).unwrap();
    assert_eq!(stranger.call_address(&address, &Knock).await, Ok(NodeId(0)));
    assert!(
        stranger
            .call_address(&address, &Echo("".into()))
            .await
            .is_err()
    );

    let keyless = Network::on_loopback("another key").unwrap();
    assert!(matches!(
        keyless.call_address(&address, &Knock).await,
        Err(CallError::Failed(_))
    ));
}

#[tokio::test]
async fn a_stream_tells_its_end_from_a_cut() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    for (server, is_cut) in [(&first, false), (&second, false), (&second, true)] {
        let mut streams = server.accept_streams("test");
        let mut sender = first.open_stream(server.node(), "test").await.unwrap();
        sender.write_all(b"rows").await.unwrap();
        match is_cut {
            true => drop(sender),
            false => sender.shutdown().await.unwrap(),
        }
        let (from, mut receiver) = streams.recv().await.unwrap();
        let mut text = String::new();
        assert_eq!(receiver.read_to_string(&mut text).await.is_err(), is_cut);
        assert_eq!(from, FIRST);
        assert!(is_cut || text == "rows");
    }
}

#[tokio::test]
async fn faults_repeat_and_drop_requests() {
    let (first, second) = pair();
    until_reachable(&first, SECOND).await;
    let runs = Arc::new(AtomicU64::new(0));
    let counted = runs.clone();
    second.serve(move |_, Knock| {
        std::future::ready(Ok(NodeId(counted.fetch_add(1, Ordering::Relaxed))))
    });
    second.faults().set(FaultPlan {
        repeat_rate: 1.0,
        ..FaultPlan::default()
    });
    assert_eq!(first.call(SECOND, &Knock).await, Ok(NodeId(0)));
    eventually(async || (runs.load(Ordering::Relaxed) == 2).then_some(())).await;

    second.faults().set(FaultPlan {
        drop_rate: 1.0,
        ..FaultPlan::default()
    });
    assert!(matches!(
        first.call(SECOND, &Knock).await,
        Err(CallError::Unanswered(_))
    ));
    assert_eq!(runs.load(Ordering::Relaxed), 2);
}

#[test]
fn random_bytes_give_frames_or_an_error() {
    let mut random = StdRng::seed_from_u64(1);
    let mut frames = 0;
    for _ in 0..20_000 {
        let length = random.random_range(0..80);
        // Mostly zeros, so that lengths and kinds are often valid.
        let byte = |_| {
            if random.random_bool(0.8) {
                0
            } else {
                random.random_range(0..12_u8)
            }
        };
        let mut buffer = BytesMut::from_iter((0..length).map(byte));
        let mut taken = 0;
        while let Ok(Some(frame)) = frame::parse(&mut buffer) {
            taken += 17 + frame.body.len();
            frames += 1;
        }
        assert_eq!(taken + buffer.len(), length);
    }
    assert!(frames > 1000);
}
