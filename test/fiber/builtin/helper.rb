# frozen_string_literal: true

require "test/unit"
require "io/nonblock"
require "socket"
require "timeout"
require "tmpdir"

# Most tests here are a block that must give one result in threads, in fibers
# on the direct path, and in fibers through a subclass that overrides every hook.
class BuiltinSchedulerTest < Test::Unit::TestCase
  HOOKS = %i[fiber block unblock kernel_sleep timeout_after io_wait io_read io_write io_pread io_pwrite io_select
             io_close process_wait address_resolve blocking_operation_wait scheduler_close close].freeze

  # Records the hooks that are called.
  module Logging
    def calls = @calls ||= []

    HOOKS.each do |hook|
      define_method(hook) do |*arguments, &block|
        calls << hook
        super(*arguments, &block)
      end
    end
  end

  # A thread or a scheduled fiber. Its value is its result or the class of its error.
  class Strand
    def initialize(&block)
      @outcome = Thread::Queue.new
      if Fiber.scheduler
        @runner = Fiber.schedule { run(block) }
      else
        @runner = Thread.new { run(block) }
        Thread.pass until @runner.stop?
      end
    end

    def value
      @value = @outcome.pop unless defined?(@value)
      @value
    end

    def done? = @outcome.closed?
    def kill = @runner.kill
    def cancel(error = RuntimeError) = @runner.raise(error)

    private

    def run(block)
      @outcome << block.call
    rescue StandardError => error
      @outcome << error.class
    ensure
      @outcome.close
    end
  end

  def setup
    omit "this Ruby has no built-in scheduler" unless defined?(Fiber::BuiltinScheduler)
    @ios = []
    @experimental = Warning[:experimental]
    Warning[:experimental] = false
  end

  def teardown
    return unless defined?(@ios)

    @ios.each { |io| outcome { io.close } }
    Warning[:experimental] = @experimental
  end

  private

  def in_thread
    thread = Thread.new do
      Thread.current.report_on_exception = false
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(30)), "hangs"
    thread.value
  ensure
    thread&.kill
  end

  # Yields the scheduler, on its thread's main fiber.
  def with_scheduler(scheduler = :builtin)
    in_thread { yield Fiber.set_scheduler(scheduler) }
  end

  # Yields the scheduler, in a scheduled fiber.
  def scheduled(scheduler = :builtin)
    result = nil
    with_scheduler(scheduler) { |installed| Fiber.schedule { result = yield installed } }
    result
  end

  def logging_scheduler = Class.new(Fiber::BuiltinScheduler) { include Logging }.new

  def assert_in_fibers(expected, &)
    assert_equal [expected], [scheduled(&)], "on the direct path"
    assert_equal [expected], [scheduled(logging_scheduler, &)], "through a subclass"
  end

  def assert_like_threads(expected, &)
    assert_equal [expected], [in_thread(&)], "in threads"
    assert_in_fibers(expected, &)
  end

  # `arrange` returns a call that waits, and one that ends the wait. Another
  # fiber must get to make the second, and Timeout must end the first cleanly.
  def assert_waits(expected, &arrange)
    assert_like_threads([Timeout::Error, false, expected]) do
      wait, release = arrange.call
      cancelled = outcome { Timeout.timeout(0.02) { wait.call } }
      waiter = start(&wait)
      sleep 0.02
      early = waiter.done?
      release.call
      [cancelled, early, waiter.value]
    end
  end

  # Runs `code` in a new process, with the scheduler installed as `scheduler`.
  def assert_program(code, stdout, stderr = [], status: 0, env: {}, &)
    program = "$stdout.sync = true; Warning[:experimental] = false; scheduler = Fiber.set_scheduler(:builtin); #{code}"
    result = assert_in_out_err([env, "-rtimeout", "-rsocket", "-"], program, stdout, stderr, timeout: 120, &)
    assert_equal status, result.exitstatus || Signal.signame(result.termsig).to_sym
  end

  def start(&) = Strand.new(&)

  def outcome
    yield
  rescue StandardError => error
    error.class
  end

  def closing(ios)
    @ios.concat(ios.is_a?(Array) ? ios : [ios])
    ios
  end

  def pipe = closing(IO.pipe)
  def socket_pair = closing(UNIXSocket.pair)
  def tcp_server = closing(TCPServer.new("127.0.0.1", 0))
  def blocking(ios) = ios.each { |io| io.nonblock = false }
  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  def fill(writer)
    total = 0
    while (written = writer.write_nonblock("." * 4096, exception: false)) != :wait_writable
      total += written
    end
    total
  end

  def with_file(content = "")
    Dir.mktmpdir do |directory|
      File.write(path = File.join(directory, "file"), content)
      yield path
    end
  end
end
