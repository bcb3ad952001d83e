//! The two calls of etcd's gRPC API that the load needs, straight on HTTP/2, so that the client costs little.

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use h2::client::SendRequest;
use prost::Message;
use tokio::net::TcpStream;

/// A gRPC message begins with a flag for compression and its length.
const PREFIX_BYTES: usize = 5;

#[derive(Message)]
struct PutRequest {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

/// It is linearizable unless it says otherwise.
#[derive(Message)]
struct RangeRequest {
    #[prost(string, tag = "1")]
    key: String,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    found: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "5")]
    value: String,
}

#[derive(Clone)]
pub struct Etcd(SendRequest<Bytes>);

impl Etcd {
    pub async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.call("Put", PutRequest { key: key.into(), value: value.into() }).await
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<String>> {
        let mut response: RangeResponse = self.call("Range", RangeRequest { key: key.into() }).await?;
        Ok(response.found.pop().map(|found| found.value))
    }

    async fn call<T: Message + Default>(&mut self, method: &str, message: impl Message) -> Result<T> {
        let mut frame = BytesMut::new();
        frame.put_u8(0);
        frame.put_u32(message.encoded_len() as u32);
        message.encode(&mut frame)?;
        let request = http::Request::post(format!("http://etcd/etcdserverpb.KV/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        std::future::poll_fn(|context| self.0.poll_ready(context)).await?;
        let (response, mut stream) = self.0.send_request(request, false)?;
        stream.send_data(frame.freeze(), true)?;

        let (head, mut body) = response.await?.into_parts();
        let mut received = Vec::new();
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            received.extend(chunk);
        }
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        ensure!(trailers.get("grpc-status").is_some_and(|status| status == "0"), "etcd refused: {trailers:?}");
        Ok(T::decode(received.get(PREFIX_BYTES..).context("etcd's answer is too short")?)?)
    }
}
