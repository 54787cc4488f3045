# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit workloads.rb WORKLOAD [SECONDS]
# Prints operations per second. The code is the same for every engine.
require "socket"
require "tempfile"
require "timeout"
require_relative "engine"

# Each workload sets up, and returns what Engine.measure asks for.
module Workloads
  PAIRS = 50
  ROUNDS = 200
  MESSAGE = "#{"x" * 63}\n".freeze

  module_function

  def sleep_zero(count = 50) = rounds(count, count == 50 ? 1000 : 200) { sleep(0) }

  # Every fiber has a timer in the heap, and none has to wait for it.
  def expiring(count)
    random = Random.new(1)
    rounds(count, 200) { sleep(random.rand(count * 1e-8)) }
  end

  # The same few fibers and timers as ever, beside `count` that are asleep.
  def beside(count)
    count.times { |index| Engine.spawn { sleep(1000 + index) } }
    expiring(100)
  end

  def rounds(count, each, &) = [count * each, -> { Engine.sum(count) { (1..each).count(&) } }]

  def queue
    [20_000, lambda do
      there = Thread::Queue.new
      back = Thread::Queue.new
      Engine.spawn { 20_000.times { back << there.pop } }
      (1..20_000).count { |number| (there << number) && back.pop == number }
    end]
  end

  def mutex
    lock = Thread::Mutex.new
    [10_000, lambda do
      counter = 0
      Engine.sum(50) { 200.times { lock.synchronize { counter = counter.tap { sleep(0) } + 1 } } }
      counter
    end]
  end

  def spawn = rounds(1000, 1) { sleep(0) }

  def timers
    random = Random.new(1)
    rounds(5000, 10) { sleep(random.rand(0.001)) }
  end

  def timeout = rounds(50, 200) { Timeout.timeout(60) { sleep(0) } }

  def tcp_pair
    TCPServer.open("127.0.0.1", 0) do |server|
      [TCPSocket.new("127.0.0.1", server.addr[1]), server.accept].each { |socket| socket.setsockopt(:TCP, :NODELAY, true) }
    end
  end

  def echo(pairs = Array.new(PAIRS) { UNIXSocket.pair }, write: ->(io, text) { io.write(text) }, &read)
    read ||= ->(io) { io.readpartial(64) }
    [PAIRS * ROUNDS, lambda do
      pairs.map(&:last).each { |far| Engine.spawn { ROUNDS.times { write.call(far, read.call(far)) } } }
      Engine.sum(PAIRS) do |index|
        near = pairs[index].first
        (1..ROUNDS).count { write.call(near, MESSAGE) && read.call(near) == MESSAGE }
      end
    end]
  end

  def echo_unix = echo
  def echo_tcp = echo(Array.new(PAIRS) { tcp_pair })
  def echo_read = echo { |io| io.read(64) }
  def echo_gets = echo(&:gets)
  def echo_recv = echo(write: ->(io, text) { io.send(text, 0) }) { |io| io.recv(64) }
  def echo_select = echo { |io| IO.select([io]) && io.read_nonblock(64) }

  # The same messages from one strand that never waits: what Ruby's IO costs by itself.
  def echo_straight
    pairs = Array.new(PAIRS) { UNIXSocket.pair }
    [PAIRS * ROUNDS, lambda do
      ROUNDS.times.sum do
        pairs.each { |pair| pair.first.write_nonblock(MESSAGE) }
        pairs.each { |pair| pair.last.write_nonblock(pair.last.read_nonblock(64)) } # rubocop:disable Style/CombinableLoops
        pairs.count { |pair| pair.first.read_nonblock(64) == MESSAGE }
      end
    end]
  end

  def echo_nonblock
    echo do |io|
      io.wait_readable while (text = io.read_nonblock(64, exception: false)) == :wait_readable
      text
    end
  end

  def echo_buffer
    buffers = Hash.new { |all, io| all[io] = IO::Buffer.new(64) }.compare_by_identity
    write = ->(io, text) { buffers[io].set_string(text) && buffers[io].write(io, 64) }
    echo(write:) do |io|
      io.wait_readable while buffers[io].read(io, 64).negative? # with no scheduler, it does not wait
      buffers[io].get_string
    end
  end

  def echo_tls
    require_relative "tls"
    context = TLS.server_context
    echo(Array.new(PAIRS) do
      sockets = UNIXSocket.pair.zip([OpenSSL::SSL::SSLContext.new, context]).map { |both| OpenSSL::SSL::SSLSocket.new(*both) }
      sockets.tap { Engine.sum(2) { |side| sockets[side].send(%i[connect accept][side]) && 1 } }
    end)
  end

  def accept
    server = UNIXServer.new("\0ruby-benchmark-#{Process.pid}")
    [1000, lambda do
      Engine.spawn { 1000.times { server.accept.tap { |socket| socket.write("x") }.close } }
      Engine.sum(10) { (1..100).count { UNIXSocket.open(server.path) { |socket| socket.read(1) == "x" } } }
    end]
  end

  def other_thread(count = 50)
    there = Thread::Queue.new
    Thread.new { loop { there.pop << :answer } }
    [count * 100, lambda do
      Engine.sum(count) do
        back = Thread::Queue.new
        (1..100).count { (there << back) && back.pop == :answer }
      end
    end]
  end

  def other_thread_16 = other_thread(16) # rubocop:disable Naming/VariableNumber

  def allocate(parked = 10_000)
    gate = Thread::Queue.new
    parked.times { Engine.spawn { gate.pop } }
    [2000, -> { (1..2000).count { Array.new(100) { |number| "item #{number}" }.size == 100 && sleep(0) } }]
  end

  def allocate_alone = allocate(0)

  # As in a loaded server, every fiber runs between one GC and the next.
  def allocate_busy = rounds(5000, 20) { Array.new(10) { |number| "item #{number}" }.size == 10 && sleep(0) }

  def resolve(count = 50) = rounds(count, 20) { Addrinfo.getaddrinfo("localhost", 80, :INET, :STREAM).any?(&:ipv4_loopback?) }
  def resolve_16 = resolve(16) # rubocop:disable Naming/VariableNumber

  def scratch_file(size) = Tempfile.new.tap { |it| it.syswrite("x" * size) }

  def file_read(size = 4096, each = 200)
    file = scratch_file(size)
    rounds(10, each) { File.read(file.path).bytesize == size }
  end

  def file_read_large = file_read(16 << 20, 1)

  def open_append_close
    file = scratch_file(0)
    size, batch = rounds(10, 200) { File.open(file.path, "a") { |log| log.write(MESSAGE) } }
    [size, -> { file.truncate(0) && batch.call && (file.size / MESSAGE.size) }]
  end

  def bulk_tcp
    near, far = tcp_pair
    block = "x" * (1 << 20)
    buffer = String.new(capacity: block.size)
    [100, lambda do
      Engine.spawn { 100.times { far.write(block) } }
      (1..100).count { near.read(block.size, buffer).bytesize == block.size }
    end]
  end

  def copy_stream
    file = scratch_file(4 << 20)
    near, far = tcp_pair
    buffer = String.new(capacity: file.size)
    [10, lambda do
      Engine.spawn { 10.times { IO.copy_stream(file.path, far) } }
      (1..10).count { near.read(file.size, buffer).bytesize == file.size }
    end]
  end

  def process = rounds(10, 5) { Process.wait2(Process.spawn("true")).last.success? }

  # Members of a group, and the same fibers without one.
  def group = [1000, -> { Fiber.group { |group| Array.new(1000) { group.schedule { sleep(0) } }.count(&:value) } }]
  def ungrouped = [1000, -> { Array.new(1000) { Fiber.schedule { sleep(0) } }.count(&:value) }]

  # These two are for a thread with no scheduler.
  def group_install = [100, -> { (1..100).count { Fiber.group { |group| group.schedule { true }.value } } }]
  def thread_join = [100, -> { (1..100).count { Thread.new { true }.value } }]

  # For the engines that are threads.
  def start_join = [100, -> { (1..100).count { Engine.spawn { true }.value } }]

  # The rest are for series.rb, and need no scheduler.

  def held_mutexes
    locks = Array.new(10_000) { Thread::Mutex.new }
    [locks.size, -> { locks.each(&:lock).count(&:unlock) }]
  end

  def numeric_address
    address = Addrinfo.ip("127.0.0.1")
    [1000, -> { (1..1000).count { address.ip_address == "127.0.0.1" } }]
  end

  def plain_fiber = [1000, -> { (1..1000).count { Fiber.new { true }.resume } }]
end

name, *arguments = ARGV.fetch(0).split(":")
Engine.measure(Float(ARGV.fetch(1, 1))) { Workloads.send(name, *arguments.map { |argument| Integer(argument) }) }
