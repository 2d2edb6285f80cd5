//! MLX's ring back end, with both of its sockets ending in this process, on loopback.
//!
//! MLX keeps one group for the life of a process, and after one lost connection its operations hang. So
//! the group's other member is always the tunnel, which outlives any peer and knows where the bytes go.
//! A receive starts only once all its bytes are here, so MLX's thread never waits for the network.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use mlx_rs::error::{Exception, Result};
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, mlx_distributed_group, mlx_stream};
use parking_lot::Mutex;
use perch_ledger::{MIB, Reservation};

/// MLX gives every group this much for sums.
const GROUP_BYTES: u64 = 32 * MIB;
/// This process is rank 0.
const TUNNEL_RANK: i32 = 1;
const PATIENCE: Duration = Duration::from_secs(5);

static RING: Mutex<Option<Ring>> = Mutex::new(None);

struct Group(mlx_distributed_group);

// SAFETY: the handle is a shared pointer, and MLX uses a group from its own threads too.
unsafe impl Send for Group {}

struct Ring {
    group: Group,
    /// What MLX sends comes out of one, and what it receives goes into the other.
    outlet: TcpStream,
    inlet: TcpStream,
}

/// The memory that [`open`] would take.
pub fn bytes_to_open() -> u64 {
    if RING.lock().is_some() { 0 } else { GROUP_BYTES }
}

/// Does nothing if it is open. Two loopback ports listen while it runs, and none afterwards.
pub fn open(reservation: &Reservation) -> io::Result<()> {
    let mut ring = RING.lock();
    if ring.is_some() {
        return Ok(());
    }
    reservation.assert_covers(GROUP_BYTES);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let own = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let hostfile = tempfile::NamedTempFile::new()?;
    serde_json::to_writer(&hostfile, &[[own], [listener.local_addr()?]])?;
    let (group, inlet) = std::thread::scope(|scope| {
        let joining = scope.spawn(|| join_group(hostfile.path()));
        let inlet = connect_while(own, || !joining.is_finished());
        (joining.join().expect("a C call does not panic"), inlet)
    });
    let (group, inlet) = (group?, inlet?);

    // Each side takes the first connection, so make sure that it was the other side's.
    listener.set_nonblocking(true)?;
    inlet.set_nonblocking(true)?;
    let (outlet, _) = listener.accept()?;
    let is_open =
        inlet.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    if !is_open || listener.accept().is_ok() {
        return Err(io::Error::other("another program connected to it; restart Perch"));
    }
    for socket in [&outlet, &inlet] {
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
    }
    *ring = Some(Ring { group, outlet, inlet });
    Ok(())
}

fn connect_while(address: SocketAddr, may_listen: impl Fn() -> bool) -> io::Result<TcpStream> {
    while may_listen() {
        // A socket can connect to itself, on a port where nothing listens yet.
        match TcpStream::connect(address) {
            Ok(socket) if socket.local_addr()? != address => return Ok(socket),
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(io::Error::other("it did not accept a connection; restart Perch"))
}

fn join_group(hostfile: &Path) -> io::Result<Group> {
    // SAFETY: MLX takes these from the environment alone. Rust's own readers of it hold a lock, and
    // so do all of macOS's. The group's handle is written by the call.
    unsafe {
        std::env::set_var("MLX_HOSTFILE", hostfile);
        std::env::set_var("MLX_RANK", "0");
        let mut group = mlx_sys::mlx_distributed_group_new();
        let status = mlx_sys::mlx_distributed_init(&raw mut group, true, c"ring".as_ptr());
        std::env::remove_var("MLX_HOSTFILE");
        std::env::remove_var("MLX_RANK");
        (status == 0).then_some(Group(group)).ok_or(io::Error::other("MLX could not make a group"))
    }
}

/// Starts a send or a receive, and does the tunnel's side of it meanwhile.
fn transfer(
    operation: impl FnOnce(*mut mlx_array, mlx_distributed_group, mlx_stream) -> i32,
    tunnel: impl FnOnce(&mut Ring) -> io::Result<()>,
) -> Result<Array> {
    let failed = |cause: &str| Exception::custom(format!("its ring {cause}"));
    let mut slot = RING.lock();
    // It is put back only if all goes well, since bytes left in a socket would shift all later ones.
    let mut ring = slot.take().ok_or_else(|| failed("is not open"))?;
    // SAFETY: the handle starts empty, and the array is its only owner afterwards.
    let (status, array) = unsafe {
        let mut result = mlx_sys::mlx_array_new();
        (operation(&raw mut result, ring.group.0, Stream::cpu().as_ptr()), Array::from_ptr(result))
    };
    if status != 0 {
        return Err(failed("refused an operation"));
    }
    mlx_rs::transforms::async_eval([&array])?;
    tunnel(&mut ring).map_err(|error| failed(&format!("broke ({error})")))?;
    array.eval()?;
    *slot = Some(ring);
    Ok(array)
}

/// Returns the bytes that MLX has sent, for a link. `array` must be evaluated.
pub fn send(array: &Array) -> Result<Vec<u8>> {
    let mut bytes = vec![0; array.nbytes()];
    transfer(
        // SAFETY: all the handles are live.
        |result, group, stream| unsafe {
            mlx_sys::mlx_distributed_send(result, array.as_ptr(), TUNNEL_RANK, group, stream)
        },
        |ring| ring.outlet.read_exact(&mut bytes),
    )?;
    Ok(bytes)
}

/// Has MLX receive the bytes that came over a link.
pub fn receive(bytes: Vec<u8>, shape: [i32; 2], dtype: Dtype) -> Result<Array> {
    let expected = mlx_rs::ops::zeros_dtype(&shape, dtype)?;
    if bytes.len() != expected.nbytes() {
        return Err(Exception::custom(format!("{} bytes came for {shape:?}", bytes.len())));
    }
    transfer(
        // SAFETY: all the handles are live.
        |result, group, stream| unsafe {
            mlx_sys::mlx_distributed_recv_like(
                result,
                expected.as_ptr(),
                TUNNEL_RANK,
                group,
                stream,
            )
        },
        |ring| ring.inlet.write_all(&bytes),
    )
}
