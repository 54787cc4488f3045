# frozen_string_literal: true

require_relative "helper"
require "monitor"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

# A loop of calls that never wait must not starve the fiber that it is waiting for.
class TestBuiltinSchedulerPolling < BuiltinSchedulerTest
  # `arrange` returns a call that polls, and one that makes it succeed.
  def assert_polling_yields(&arrange)
    assert_like_threads(true) do
      poll, release = arrange.call
      releaser = start { sleep(0.005) && release.call }
      limit = now + EnvUtil.apply_timeout_scale(10)
      nil until (found = poll.call) || now > limit
      releaser.value
      found ? true : :starved
    end
  end

  def succeeds?
    yield
    true
  rescue ThreadError, IO::WaitReadable, IO::WaitWritable
    false
  end

  { wait: ->(pid) { Process.wait(pid, Process::WNOHANG) }, wait_for_any: ->(_) { Process.wait2(-1, Process::WNOHANG) },
    status_wait: ->(pid) { Process::Status.wait(pid, Process::WNOHANG) } }.each do |name, poll|
    define_method("test_#{name}_with_wnohang") do
      assert_polling_yields do
        reader, writer = pipe
        pid = spawn("read line; exit", in: reader)
        [-> { poll.call(pid) }, -> { writer.close }]
      end
    end
  end

  def test_queue_pop
    [Thread::Queue.method(:new), -> { Thread::SizedQueue.new(1) }].each do |make|
      assert_polling_yields { make.call.then { |queue| [-> { queue.pop(timeout: 0) }, -> { queue << 1 }] } }
      assert_polling_yields { make.call.then { |queue| [-> { succeeds? { queue.pop(true) } }, -> { queue << 1 }] } }
    end
  end

  def test_sized_queue_push
    assert_polling_yields { (Thread::SizedQueue.new(1) << 1).then { |queue| [-> { queue.push(2, timeout: 0) }, -> { queue.pop }] } }
    assert_polling_yields { (Thread::SizedQueue.new(1) << 1).then { |queue| [-> { succeeds? { queue.push(2, true) } }, -> { queue.pop }] } }
  end

  { Thread::Mutex => :try_lock, Monitor => :try_enter }.each do |kind, try|
    define_method("test_#{try}") do
      assert_polling_yields do
        lock = kind.new
        gate = Thread::Queue.new
        start { lock.synchronize { gate.pop } }
        [-> { lock.send(try) }, -> { gate.close }]
      end
    end
  end

  def test_condition_variable
    assert_polling_yields do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      ready = false
      [-> { mutex.synchronize { condition.wait(mutex, 0).then { ready } } }, -> { ready = true }]
    end
  end

  def test_thread_join
    assert_polling_yields do
      gate = Thread::Queue.new
      thread = Thread.new { gate.pop }
      [-> { thread.join(0) }, -> { gate.close }]
    end
  end

  { select: ->(io) { IO.select([io], nil, nil, 0) }, wait_readable: ->(io) { io.wait_readable(0) },
    read_nonblock: ->(io) { io.read_nonblock(1, exception: false) == "x" }, raising_read_nonblock: ->(io) { succeeds? { io.read_nonblock(1) } },
    recv_nonblock: ->(io) { io.recv_nonblock(1, exception: false) == "x" }, recvmsg_nonblock: ->(io) { succeeds? { io.recvmsg_nonblock } },
    wait_for_single_fd: ->(io) { Bug::Scheduler.wait_for_single_fd(io.fileno, IO::READABLE, 0).positive? },
    fd_select: ->(io) { Bug::Scheduler.fd_select(io.fileno, 0).last } }.each do |name, poll|
    define_method("test_#{name}") do
      assert_polling_yields { socket_pair.then { |near, far| [-> { instance_exec(near, &poll) }, -> { far.write("x") }] } }
    end
  end

  { wait_writable: ->(io) { io.wait_writable(0) }, write_nonblock: ->(io) { succeeds? { io.write_nonblock("x") } },
    sendmsg_nonblock: ->(io) { succeeds? { io.sendmsg_nonblock("x") } } }.each do |name, poll|
    define_method("test_#{name}") do
      assert_polling_yields do
        near, far = socket_pair
        filled = fill(near)
        [-> { instance_exec(near, &poll) }, -> { far.read(filled) }]
      end
    end
  end

  def test_accept_nonblock
    assert_polling_yields do
      server = tcp_server
      [-> { succeeds? { server.accept_nonblock.close } }, -> { closing(TCPSocket.new("127.0.0.1", server.addr[1])) }]
    end
  end

  def test_flock
    with_file do |path|
      assert_polling_yields do
        holder, file = Array.new(2) { closing(File.open(path)) }
        holder.flock(File::LOCK_EX)
        [-> { file.flock(File::LOCK_EX | File::LOCK_NB) && file.flock(File::LOCK_UN) }, -> { holder.close }]
      end
    end
  end

  def test_timeout_ends_a_polling_loop
    queue = Thread::Queue.new
    mutex = Thread::Mutex.new.lock
    [-> { queue.pop(timeout: 0) }, -> { mutex.try_lock }].each do |poll|
      assert_like_threads(Timeout::Error) do
        limit = now + EnvUtil.apply_timeout_scale(10)
        outcome { Timeout.timeout(0.005) { poll.call while now < limit } }
      end
    end
  ensure
    mutex&.unlock
  end

  def test_many_waits_that_have_no_event_try_no_more_often_than_a_few
    assert_program(<<~RUBY, %w[true])
      gate = Thread::Queue.new
      tries = 0
      pattern = -> { /\#{gate.pop}/o }
      2000.times { Fiber.schedule(&pattern) }
      Fiber.schedule do
        TracePoint.new(:fiber_switch) { tries += 1 }.enable(target_thread: nil) { started = now; sleep 0.3; p tries < 2000 + (now - started) * 10_000 }
        gate.close
      end
    RUBY
  end
end
