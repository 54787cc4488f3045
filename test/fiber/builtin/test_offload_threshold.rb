# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerOffloadThreshold < BuiltinSchedulerTest
  def setup
    super
    require "-test-/builtin_scheduler"
  end

  def test_setting
    scheduler = Fiber::BuiltinScheduler.new
    assert_nil scheduler.offload_threshold
    [0, -1, Float::NAN, Float::INFINITY].each { |bad| assert_raise(ArgumentError) { scheduler.offload_threshold = bad } }
    assert_raise(TypeError) { scheduler.offload_threshold = "1" }
    scheduler.offload_threshold = 2
    assert_in_delta 2.0, scheduler.offload_threshold, 1e-12
  end

  def test_off_by_default
    assert_in_fibers([false, false]) { Array.new(2) { moved?(5) } }
  end

  def test_slow_call_moves_until_it_is_turned_off
    [:builtin, logging_scheduler].each do |kind|
      offloading(0.001, kind) do |scheduler|
        assert_equal [false, true, true], Array.new(3) { moved?(5) }
        scheduler.offload_threshold = nil
        assert_false moved?(5)
      end
    end
  end

  def test_brief_calls_stay
    offloading(10) { assert_equal [false], Array.new(100) { moved?(0) }.uniq }
  end

  def test_call_that_has_become_brief_returns
    offloading(0.02) do
      moved?(30)
      assert moved?(0)
      assert(1000.times.any? { !moved?(0) })
    end
  end

  def test_stays_in_a_blocking_section
    offloading do
      moved?(5)
      assert_equal [false, true], [Fiber.blocking { moved?(5) }, moved?(5)]
    end
  end

  def test_cancellation
    needs_method(Fiber, :join)
    offloading do
      assert_equal(Timeout::Error, outcome { Timeout.timeout(0.01) { endless } })
      assert_equal IOError, Fiber.schedule { outcome { endless } }.tap { _1.raise(IOError) }.value
      assert_nil Fiber.schedule { endless }.kill.value
    end
  end

  def test_a_call_with_an_unblock_function_never_runs_in_place
    offloading(10) { assert_equal [true], Array.new(100) { Bug::Scheduler.unmarked(0, true) }.uniq }
  end

  # A library's recursive lock needs that.
  def test_a_callbacks_calls_run_on_the_native_thread_that_called_back
    offloading do
      [true, false].product([true, false]) do |outer, inner|
        threads = []
        threads << Bug::Scheduler.native_thread(outer) { threads << Bug::Scheduler.native_thread(inner) { threads << Bug::Scheduler.native_thread(true) } }
        assert_equal [3, 1], [threads.size, threads.uniq.size], [outer, inner].inspect
      end
    end
  end

  def test_an_enumerator_may_pause_in_a_callback
    offloading do
      steps = Enumerator.new { |out| Bug::Scheduler.native_thread(true) { out << 1 << 2 } }
      assert_equal [1, 2, StopIteration], Array.new(3) { outcome { steps.next } }
    end
  end

  def test_a_paused_enumerator_keeps_no_other_call_in_place
    offloading do
      steps = Enumerator.new { |out| Bug::Scheduler.native_thread(false) { out << 1 } }
      assert_equal [1, true], [steps.next, Bug::Scheduler.unmarked(0, true)]
    end
  end

  def test_a_fiber_that_a_callback_resumes_uses_the_same_native_thread
    offloading do
      [true, false].each do |outer|
        inner = nil
        assert_equal Bug::Scheduler.native_thread(outer) { inner = Fiber.new { Bug::Scheduler.native_thread(true) }.resume }, inner
      end
    end
  end

  def test_only_the_first_call_holds_the_thread_under_time_slices
    needs_method(Fiber, :join)
    needs_method(Fiber::BuiltinScheduler, :time_slice=)
    offloading do |scheduler|
      scheduler.time_slice = 0.001
      assert_equal [false, true, true], Array.new(3) { Fiber.schedule { moved?(30) } }.map(&:value)
    end
  end

  def test_rubys_own_functions_stay
    needs_method(Fiber::BuiltinScheduler, :stats)
    offloading(1e-9) do |scheduler|
      assert_equal [[true, true], 0, [false, true]], [Array.new(2) { Bug::Scheduler.unmarked_in_core }, scheduler.stats[:offloads], Array.new(2) { moved?(0) }]
    end
  end

  def test_starting_processes_is_unharmed
    offloading(1e-9) do
      assert_equal [[true, "out\n", Errno::ENOENT]] * 3, Array.new(3) { [system("true"), `echo out`, outcome { spawn("/missing") }] }
    end
  end

  def test_fiddle_keeps_errno_and_tells_functions_apart
    needs_method(Fiber::BuiltinScheduler, :stats)
    needs "fiddle"
    offloading(1e-9) do |scheduler|
      close, chdir = [["close", :int], ["chdir", :voidp]].map { |name, type| libc(name, [type], :int) }
      calls = [[close, -1], [close, -1], [chdir, ""], [chdir, ""]]
      results = calls.map { |function, argument| [function.call(argument), Fiddle.last_error, scheduler.stats[:offloads]] }
      assert_equal [[-1, Errno::EBADF::Errno, 0], [-1, Errno::EBADF::Errno, 1], [-1, Errno::ENOENT::Errno, 1], [-1, Errno::ENOENT::Errno, 2]], results
    end
  end

  def test_a_function_that_calls_back_stays
    needs_method(Fiber::BuiltinScheduler, :stats)
    needs "fiddle"
    offloading do |scheduler|
      qsort = libc("qsort", %i[voidp size_t size_t voidp], :void)
      callers = []
      compare = Fiddle::Closure::BlockCaller.new(Fiddle::TYPE_INT, [Fiddle::TYPE_VOIDP] * 2) do |left, right|
        callers << Fiber.current
        sleep 0.002
        left[0] <=> right[0]
      end
      assert_equal ["abc"] * 2, Array.new(2) { (+"cab").tap { qsort.call(_1, 3, 1, compare) } }
      assert_equal [[Fiber.current], 0], [callers.uniq, scheduler.stats[:offloads]]
      callers.freeze
      assert_raise(FrozenError) { qsort.call(+"cab", 3, 1, compare) }
    ensure
      compare&.free
    end
  end

  def test_openssl_key_generation
    needs_method(Fiber::BuiltinScheduler, :stats)
    needs "openssl"
    offloading(1e-9) do |scheduler|
      keys = Array.new(2) { OpenSSL::PKey.generate_key("RSA", rsa_keygen_bits: 1024) }
      assert(keys.all? { _1.verify("SHA256", _1.sign("SHA256", "text"), "text") })
      assert_raise(OpenSSL::PKey::PKeyError) { OpenSSL::PKey.generate_key("EC") }
      assert_equal(:stopped, OpenSSL::PKey.generate_key("RSA", rsa_keygen_bits: 1024) { break :stopped })
      assert_operator scheduler.stats[:offloads], :>=, 3
    end
  end

  # Uncancelled, this would take many minutes.
  def test_openssl_key_generation_is_cancelled
    needs_method(Fiber, :join)
    needs_method(Fiber::BuiltinScheduler, :stats)
    needs "openssl"
    offloading(1e-9) do |scheduler|
      generate = proc { OpenSSL::PKey.generate_parameters("DH", dh_paramgen_prime_len: 8192) }
      assert_equal(Timeout::Error, outcome { Timeout.timeout(0.01, &generate) })
      assert_nil Fiber.schedule(&generate).kill.value
      assert_equal 2, scheduler.stats[:offloads]
    end
  end

  private

  def moved?(milliseconds) = Bug::Scheduler.unmarked(milliseconds, false)
  def endless = Bug::Scheduler.unmarked(-1, true)
  def libc(name, arguments, result) = Fiddle::Function.new(Fiddle::Handle::DEFAULT[name], arguments, result)

  def needs(library)
    EnvUtil.suppress_warning { require library }
  rescue LoadError
    omit "needs #{library}"
  end

  def offloading(threshold = 0.001, kind = :builtin)
    scheduled(kind) do |scheduler|
      scheduler.offload_threshold = threshold
      yield scheduler
    end
  end
end
