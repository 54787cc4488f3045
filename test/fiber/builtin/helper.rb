# frozen_string_literal: true

require "test/unit"
require "io/nonblock"
require "socket"
require "timeout"
require "tmpdir"
require_relative "strand"

# Most tests here are a block that must give one result in threads, in fibers
# on the direct path, and in fibers through a subclass that overrides every hook.
class BuiltinSchedulerTest < Test::Unit::TestCase
  include Strands

  HOOKS = %i[fiber block unblock kernel_sleep timeout_after io_wait io_read io_write io_pread io_pwrite io_select
             io_close process_wait address_resolve blocking_operation_wait scheduler_close close].freeze

  # Records the hooks that are called.
  module Logging
    def calls = @calls ||= []

    HOOKS.each do |hook|
      next unless defined?(Fiber::BuiltinScheduler) && Fiber::BuiltinScheduler.method_defined?(hook)

      define_method(hook) do |*arguments, &block|
        calls << hook
        super(*arguments, &block)
      end
      ruby2_keywords hook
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
  def assert_program(code, stdout, stderr = [], **, &)
    assert_process("scheduler = Fiber.set_scheduler(:builtin); #{code}", stdout, stderr, **, &)
  end

  # For code that may crash, hold the GVL or change its process: runs it in a
  # thread of one new process, and in a scheduled fiber of another.
  def assert_program_like_threads(code, stdout, stderr = [], **)
    assert_process("Thread.new do #{code}\nend.join", stdout, stderr, message: "in threads", **)
    assert_program("Fiber.schedule do #{code}\nend", stdout, stderr, message: "in fibers", **)
  end

  def assert_process(code, stdout, stderr = [], status: 0, env: {}, message: nil, &)
    program = "$stdout.sync = true; Warning[:experimental] = false; include Strands; #{code}"
    arguments = [env, "-rtimeout", "-rsocket", "-rio/nonblock", "-r#{__dir__}/strand", "-"]
    result = assert_in_out_err(arguments, program, stdout, stderr, message, timeout: 120, &)
    assert_equal status, result.exitstatus || Signal.signame(result.termsig).to_sym, message
  end

  # The block's value, from a fiber that parked in it. Each try has a new fiber,
  # which owes nobody a turn. It takes several if a worker is done at once.
  def value_after_parking(&)
    5000.times do
      strand = start(&)
      return strand.value unless strand.done?
    end
    :never_parked
  end

  def main_program_waits?
    with_scheduler { start { sleep 0 }.then { |strand| sleep(0.001) && strand.done? } }
  end

  def needs_main_program_waits = main_program_waits? || omit("needs fibers to run while the main program waits")
  def linux_only = RUBY_PLATFORM.include?("linux") || omit("needs Linux")
  def linux_calls? = RUBY_PLATFORM.include?("linux") && !ENV.key?("RUBY_BUILTIN_SCHEDULER_PORTABLE")
  def needs_linux_calls = linux_calls? || omit("needs the calls that only Linux has")
  def needs_method(owner, name) = owner.method_defined?(name) || omit("needs #{owner}##{name}")
  def sanitized? = RbConfig::CONFIG["configure_args"].include?("-fsanitize")
  def needs_callcc = sanitized? && omit("callcc does not work under ASan")

  # The fakes cannot be undone, so only a program of its own may call them.
  def needs_fake_calls
    works = system(EnvUtil.rubybin, "-r-test-/builtin_scheduler", "-e", "exit! Bug::Scheduler.fake_early_eof", err: File::NULL)
    omit "needs seccomp(2)" unless works
  end

  def closing(ios)
    @ios.concat(ios.is_a?(Array) ? ios : [ios])
    ios
  end

  def pipe = closing(IO.pipe)
  def socket_pair = closing(UNIXSocket.pair)
  def tcp_server = closing(TCPServer.new("127.0.0.1", 0))
  def tcp_pair = tcp_server.then { |server| closing([TCPSocket.new("127.0.0.1", server.addr[1]), server.accept]) }
  def blocking(ios) = ios.each { |io| io.nonblock = false }

  def with_file(content = "")
    Dir.mktmpdir do |directory|
      File.write(path = File.join(directory, "file"), content)
      yield path
    end
  end
end
