# frozen_string_literal: true

require_relative "helper"
require "delegate"
require "zlib"

# The thread's scheduler is an object that passes each hook on to the built-in one.
class TestBuiltinSchedulerProxy < BuiltinSchedulerTest
  # Has the hooks and nothing else, so it does not give away what it wraps.
  class Forwarder
    def initialize(target) = @target = target

    BuiltinSchedulerTest::HOOKS.each { |hook| define_method(hook) { |*all, &block| @target.public_send(hook, *all, &block) } }
  end

  def assert_in_fibers(expected, &)
    [SimpleDelegator, Forwarder].each do |kind|
      assert_equal [expected], [scheduled(kind.new(Fiber::BuiltinScheduler.new), &)], "through a #{kind}"
    end
  end

  def test_the_thread_keeps_a_scheduler_that_its_proxy_lets_go_of
    assert_process(<<~RUBY, %w[1])
      require "delegate"
      proxy = SimpleDelegator.new(nil)
      Thread.new { proxy.__setobj__(Fiber::BuiltinScheduler.new) && nil }.join
      Fiber.set_scheduler(proxy)
      Fiber.new { proxy.closed? || proxy.__setobj__(Object.new) }.resume
      3.times { GC.start }
      p ObjectSpace.each_object(Fiber::BuiltinScheduler).count
    RUBY
  end

  def test_the_proxy_is_the_scheduler_until_it_is_closed
    inner = Fiber::BuiltinScheduler.new
    proxy = SimpleDelegator.new(inner)
    with_scheduler(proxy) do
      seen = []
      Fiber.schedule { sleep(0.001) && (seen << Fiber.scheduler << Fiber.current_scheduler) }
      proxy.run
      Fiber.schedule { sleep(0.001) && (seen << Fiber.scheduler) }
      Fiber.set_scheduler(nil)
      assert_equal [[true] * 3, true, nil], [seen.map { |it| it.equal?(proxy) }, inner.closed?, Fiber.scheduler]
    end
  end

  def test_the_proxy_sees_the_hooks
    proxy = Class.new(Forwarder) { include BuiltinSchedulerTest::Logging }.new(Fiber::BuiltinScheduler.new)
    scheduled(proxy) do
      reader, writer = pipe
      start { sleep(0.001) && writer.write("x") }.tap { Timeout.timeout(20) { IO.select([reader]) && reader.read(1) } }.value
      start { sleep 0 }.value
    end
    assert_empty %i[fiber kernel_sleep io_read io_write io_select timeout_after block unblock scheduler_close] - proxy.calls
  end

  def test_queues_locks_and_threads
    assert_waits(:item) { Thread::Queue.new.then { |queue| [-> { queue.pop }, -> { Thread.new { queue << :item }.join }] } }
    assert_waits(:inside) do
      mutex = Thread::Mutex.new
      gate = Thread::Queue.new
      start { mutex.synchronize { gate.pop } }
      [-> { mutex.synchronize { :inside } }, -> { gate.close }]
    end
  end

  def test_reads_and_writes
    [:itself.to_proc, method(:blocking)].each do |mode|
      assert_waits("x\n") { mode.call(pipe).then { |reader, writer| [-> { reader.gets }, -> { writer.puts("x") }] } }
      assert_like_threads([300_000] * 2) do
        near, far = mode.call(socket_pair)
        [start { near.write("x" * 300_000) }, start { far.read(300_000).size }].map(&:value)
      end
    end
  end

  def test_sockets_and_lookups
    assert_waits("x") do
      server = tcp_server
      [-> { closing(server.accept).recv(1) }, -> { closing(TCPSocket.new("localhost", server.addr[1])).write("x") }]
    end
  end

  def test_children
    assert_waits(3) do
      reader, writer = pipe
      pid = spawn("read line; exit 3", in: reader)
      [-> { Process.wait2(pid).last.exitstatus }, -> { writer.puts }]
    end
  end

  def test_offloaded_work
    text = Random.new(1).bytes(2_000_000)
    assert_in_fibers(Zlib.crc32(Zlib.deflate(text))) { value_after_parking { Zlib.crc32(Zlib.deflate(text)) } }
  end

  def test_close_raise_and_kill_end_a_wait
    assert_like_threads([IOError, RuntimeError, nil]) do
      readers = Array.new(3) { pipe.first }
      waiters = readers.map { |reader| start { reader.read } }
      readers[0].close
      waiters[1].cancel
      waiters[2].kill
      waiters.map(&:value)
    end
  end

  PROXY = "require 'delegate'; Fiber.set_scheduler(SimpleDelegator.new(Fiber::BuiltinScheduler.new)); GC.start\n"

  def test_the_end_of_the_program
    assert_program("#{PROXY}Fiber.schedule { sleep 0.001; puts 'ran'; raise 'boom' }", %w[ran], /boom/, status: 1)
    assert_program("#{PROXY}Fiber.schedule { begin; sleep; ensure sleep 0.001; puts 'cleaned'; end }; exit 7", %w[cleaned], status: 7)
  end

  def test_fork
    assert_program(<<~RUBY, ["[nil, false]", "parent"])
      #{PROXY}
      gate = Thread::Queue.new
      parked = Fiber.schedule { gate.pop; puts "parent" }
      Fiber.schedule { Process.wait(fork { gate.close; p [Fiber.scheduler, parked.alive?] }); gate.close }
    RUBY
  end

  def test_a_scheduler_whose_hook_has_raised_is_no_proxy
    assert_process(<<~RUBY, ["scheduler is not installed; pass it to Fiber.set_scheduler first"])
      Fiber.set_scheduler(Class.new { %i[block unblock io_wait kernel_sleep].each { |hook| define_method(hook) { |*| raise IOError } } }.new)
      Fiber.new do
        sleep 1
      rescue IOError
        begin
          Fiber::BuiltinScheduler.new.kernel_sleep(0)
        rescue FiberError => error
          puts error.message
        end
      end.resume
    RUBY
  end

  def test_a_proxy_that_was_never_called_serves_at_exit_handlers
    assert_process(<<~RUBY, %w[ran])
      require "delegate"
      Fiber.set_scheduler(SimpleDelegator.new(Fiber::BuiltinScheduler.new))
      at_exit { Fiber.schedule { sleep(0.001) && puts("ran") } }
    RUBY
  end
end
