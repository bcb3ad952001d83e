//! `load quorumd|etcd|etcd-shared ADDRESS write|read CLIENTS SECONDS`
//!
//! Each client has a key of its own and one request under way. It keeps one connection; under `etcd-shared` all
//! clients share one, as the users of etcd's own library do. Reads are up to date. It prints one line of JSON.

mod etcd;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use quorumd_ipc::{AsyncClient, Condition};
use tokio::task::JoinSet;

use etcd::Etcd;

const VALUE_BYTES: usize = 100;

enum Store {
    Quorumd(AsyncClient),
    Etcd(Etcd),
}

impl Store {
    async fn write(&mut self, key: &str, value: &str) -> Result<()> {
        match self {
            Self::Quorumd(client) => Ok(client.set_attr(key, value, Condition::Always).await.map(drop)?),
            Self::Etcd(client) => client.put(key, value).await,
        }
    }

    async fn read(&mut self, key: &str) -> Result<Option<String>> {
        match self {
            Self::Quorumd(client) => Ok(client.attr(key).await?.map(|attr| attr.value)),
            Self::Etcd(client) => client.get(key).await,
        }
    }
}

fn value(number: usize) -> String {
    format!("{number:0VALUE_BYTES$}")
}

async fn time_requests(mut store: Store, key: String, write: bool, until: Instant) -> Result<Vec<Duration>> {
    let (mut times, mut last) = (Vec::new(), value(0));
    while Instant::now() < until {
        let began = Instant::now();
        if write {
            last = value(times.len() + 1);
            store.write(&key, &last).await?;
        } else {
            ensure!(store.read(&key).await?.as_ref() == Some(&last), "{key} has the wrong value");
        }
        times.push(began.elapsed());
    }
    ensure!(store.read(&key).await? == Some(last), "{key} lost its last write");
    Ok(times)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [system, address, verb, clients, seconds] = &args[..] else { bail!("usage: see the top of main.rs") };
    ensure!(verb == "write" || verb == "read", "the verb is write or read");
    let mut stores = Vec::new();
    for number in 0..clients.parse::<std::num::NonZeroUsize>()?.get() {
        let mut store = match (system.as_str(), stores.first()) {
            ("quorumd", _) => Store::Quorumd(AsyncClient::connect(address)?),
            ("etcd-shared", Some((Store::Etcd(first), _))) => Store::Etcd(first.clone()),
            ("etcd" | "etcd-shared", _) => Store::Etcd(Etcd::connect(address).await?),
            _ => bail!("unknown system {system}"),
        };
        let key = format!("load/{number}");
        store.write(&key, &value(0)).await?;
        stores.push((store, key));
    }
    let began = Instant::now();
    let until = began + Duration::try_from_secs_f64(seconds.parse()?)?;
    let tasks: JoinSet<_> =
        stores.into_iter().map(|(store, key)| time_requests(store, key, verb == "write", until)).collect();
    let mut times = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let rate = times.len() as f64 / began.elapsed().as_secs_f64();
    ensure!(!times.is_empty(), "no request was made");
    times.sort_unstable();
    let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
    println!(r#"{{"per_s":{rate:.0},"p50_us":{p50:.1},"p99_us":{p99:.1}}}"#);
    Ok(())
}
