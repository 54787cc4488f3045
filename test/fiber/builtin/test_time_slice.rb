# frozen_string_literal: true

require_relative "helper"
require "monitor"

# A fiber that spins until another has run can only end if it is preempted.
class TestBuiltinSchedulerTimeSlice < BuiltinSchedulerTest
  SPIN = "def spin(time) = (stop = now + time; nil while now < stop);"

  def setup
    super
    needs_method(Fiber, :join)
  end

  def test_setting
    scheduler = Fiber::BuiltinScheduler.new
    assert_nil scheduler.time_slice
    [0, -1, Float::NAN, Float::INFINITY].each { |bad| assert_raise(ArgumentError) { scheduler.time_slice = bad } }
    assert_raise(TypeError) { scheduler.time_slice = "1" }
    scheduler.time_slice = 1/1000r
    assert_in_delta 0.001, scheduler.time_slice, 1e-12
    with_scheduler(scheduler) { assert_equal :done, spin_until_another_runs }
  end

  def test_turning_it_off_lets_preempted_fibers_go_on
    sliced do |scheduler|
      off = false
      fiber = Fiber.schedule { (nil until off) || undisturbed? { spin } }
      scheduler.time_slice = nil
      off = true
      assert fiber.value
    end
  end

  def test_main_program_and_enumerators_give_way
    sliced do
      assert_equal [false, false], [undisturbed? { spin(30) }, Fiber.schedule { undisturbed? { Enumerator.new { _1 << spin(30) }.next } }.value]
    end
  end

  def test_under_yjit
    omit "needs YJIT" unless defined?(RubyVM::YJIT)
    assert_program(<<~RUBY, %w[done])
      RubyVM::YJIT.enable
      scheduler.time_slice = 0.001
      def count(limit) = (n = 0; n += 1 until $done || n == limit)
      100.times { count(10) }
      Fiber.schedule { count(-1); puts :done }
      $done = true
    RUBY
  end

  def test_in_a_regexp_match
    sliced do
      fiber = Fiber.schedule { /\A(a*)*\1b\z/.match?("#{"a" * 60}bc") }
      assert_predicate fiber, :alive?
      assert_nil fiber.kill.value
    end
  end

  def test_interrupts_reach_a_computing_fiber
    sliced do
      assert_equal Timeout::Error, Fiber.schedule { outcome { Timeout.timeout(0.01) { loop { nil } } } }.value
      assert_equal IOError, Fiber.schedule { outcome { loop { nil } } }.tap { _1.raise(IOError) }.value
      assert_not_predicate Fiber.schedule { loop { nil } }.kill.join, :alive?
    end
  end

  def test_a_members_error_reaches_a_computing_owner
    needs_method(Fiber.singleton_class, :group)
    sliced { assert_equal(IOError, outcome { Fiber.group { |group| group.schedule { sleep(0.001) && raise(IOError) } && loop { nil } } }) }
  end

  def test_handle_interrupt_defers_them
    %i[never on_blocking].each do |timing|
      sliced do
        log = []
        fiber = Fiber.schedule do
          log << outcome { Thread.handle_interrupt(IOError => timing) { (log << :in) && (nil until log.include?(:sent)).then { log << :out } } }
        end
        sleep 0 while log.empty?
        fiber.raise(IOError)
        log << :sent
        assert_equal [:in, :sent, :out, IOError], fiber.value
      end
    end
  end

  def test_never_in_a_blocking_section
    sliced do
      [-> { spin }, -> { Enumerator.new { _1 << spin }.next }].each do |work|
        assert(Fiber.blocking { undisturbed?(&work) })
        assert Fiber.schedule { Fiber.blocking { undisturbed?(&work) } }.value
      end
    end
  end

  def test_never_in_a_handler
    ["spin(0.02)", "spinner.next"].each do |work|
      assert_program(<<~RUBY, %w[true true true])
        #{SPIN}
        scheduler.time_slice = 0.001
        turns = 0
        results = []
        spinner = Enumerator.new { |out| loop { out << spin(0.02) } }.tap(&:next)
        Fiber.schedule { turns += 1 until results.size == 3 }
        handler = proc { before = turns; #{work}; results << (before == turns) }
        trap(:USR1, &handler)
        Fiber.schedule do
          Process.kill(:USR1, $$)
          nil while results.empty?
          TracePoint.new(:c_call) { handler.call if _1.method_id == :itself }.enable(target_thread: nil) { 1.itself }
          once = proc { handler.call if results.size == 2 }
          (ObjectSpace.define_finalizer(Object.new, once); GC.start) while results.size == 2
          puts results
        end
      RUBY
    end
  end

  def test_trap_handler_waits_for_a_preempted_fiber
    assert_program(<<~RUBY, %w[joined])
      #{SPIN}
      scheduler.time_slice = 0.001
      fiber = Fiber.schedule { nil until $spinning; spin(0.01); Process.kill(:USR1, $$); spin(0.01); :joined }
      trap(:USR1) { $result = fiber.value }
      $spinning = true
      nil until $result
      puts $result
    RUBY
  end

  def test_woken_fibers_go_first
    sliced(0.005) do
      reader, writer = pipe
      log = []
      woken = Fiber.schedule { reader.read(1) && (log << :woken) }
      written = settled = false
      3.times { Fiber.schedule { (nil until written) || (log << :spent) } }
      Fiber.schedule { (nil until settled) || (Fiber.blocking { written = writer.write(".") } && spin(30) { log.any? }) }
      settled = sleep(0.001)
      assert_equal :woken, woken.value.first
    end
  end

  def test_busy_fibers_starve_no_preempted_one
    sliced do
      computing = Fiber.schedule { spin(0.02) }
      sleep 0 while computing.alive?
      assert computing.value
    end
  end

  def test_new_computations_starve_no_older_one
    needs_method(Fiber.singleton_class, :group)
    sliced(0.01) do
      sleep 0 # until it has waited, the main program starts its fibers in peace
      arriving = false
      old = Fiber.schedule { nil until arriving }
      Fiber.group do |group|
        arriving = true
        assert(40.times.any? { group.schedule { loop { nil } } && !old.alive? })
        group.cancel
      end
    end
  end

  def test_locks_hold
    [Thread::Mutex.new, Monitor.new].each do |lock|
      count = 0
      arrived = []
      add = proc { count = count.tap { spin(0.0003) && (nil until arrived.size == 4) } + 1 }
      sliced(0.0001) { 4.times { Fiber.schedule { (arrived << true) && 20.times { lock.synchronize(&add) } } } }
      assert_equal 80, count
    end
  end

  def test_condition_variable
    lock = Thread::Mutex.new
    changed = Thread::ConditionVariable.new
    log = []
    take_turn = proc do |own|
      changed.wait(lock) until log.size % 3 == own
      log << spin(0.0003).then { own }
      changed.broadcast
    end
    sliced(0.0001) { 3.times { |own| Fiber.schedule { 20.times { lock.synchronize { take_turn.call(own) } } } } }
    assert_equal [0, 1, 2] * 20, log
  end

  def test_require_and_autoload
    Dir.mktmpdir do |directory|
      %w[Required Loaded].each do
        File.write("#{directory}/#{_1}.rb", "puts :loading; class #{_1}; nil until $arrived.size == 4; spin(0.01); DONE = 1; end")
      end
      assert_program(<<~RUBY, %w[loading 4 loading 4])
        #{SPIN}
        scheduler.time_slice = 0.0001
        autoload :Loaded, "#{directory}/Loaded.rb"
        $arrived = []
        p Array.new(4) { Fiber.schedule { $arrived << true; require "#{directory}/Required.rb"; Required::DONE } }.sum(&:value)
        $arrived = []
        p Array.new(4) { Fiber.schedule { $arrived << true; Loaded::DONE } }.sum(&:value)
      RUBY
    end
  end

  # Left alone, a thread of this priority would keep the GVL for 0.8 s at a time.
  def test_computing_thread_hands_the_gvl_over
    assert_program(<<~RUBY, %w[done])
      scheduler.time_slice = 0.001
      Thread.new { Thread.current.priority = 3; loop {} }
      Fiber.schedule { 300.times { sleep 0.0001 }; puts :done }
    RUBY
  end

  def test_no_ticks_while_idle
    linux_only
    assert_program(<<~'RUBY', %w[true])
      def wakeups = Dir["/proc/self/task/*/status"].sum { File.read(_1)[/^voluntary_ctxt_switches:\s*(\d+)/, 1].to_i }
      scheduler.time_slice = 0.0001
      sleeper = Fiber.schedule { sleep }
      before = Fiber.blocking { wakeups }
      sleep 0.3
      p Fiber.blocking { wakeups } - before < 300
      sleeper.kill
    RUBY
  end

  def test_fork_leaves_the_parent_sliced
    assert_program(<<~RUBY, %w[child parent])
      scheduler.time_slice = 0.001
      Fiber.schedule { nil until $done; puts :parent }
      Process.wait(fork { Fiber.set_scheduler(:builtin).time_slice = 0.001; Fiber.schedule { loop {} }.kill.join; puts :child })
      $done = true
    RUBY
  end

  # In the main program, Timeout's own thread would raise, wherever it got the GVL.
  def test_a_slice_does_not_end_inside_a_c_function_that_calls_a_method
    labels = scheduled do |scheduler|
      scheduler.time_slice = 0.0002
      Array.new(100) do
        Timeout.timeout(0.001) { loop { Comparable.instance_method(:clamp).bind_call("b", "a", "c") } }
      rescue Timeout::Error => error
        error.cause.backtrace_locations.map(&:base_label)
      end
    end
    assert_not_include labels.flatten.uniq, "clamp"
  end

  def test_a_slice_ends_in_a_loop_that_is_all_c
    endless = proc { outcome { Timeout.timeout(0.01) { (1..).each(&:itself) } } }
    sliced { assert_equal [Timeout::Error] * 2, [endless.call, Fiber.schedule(&endless).value] }
  end

  def test_slices_in_several_ractors
    assert_process(<<~RUBY, ["[:done]"])
      ractors = Array.new(4) do
        Ractor.new do
          scheduler = Fiber.set_scheduler(:builtin)
          scheduler.time_slice = 0.0002
          20_000.times { Fiber.schedule { "x" * 100_000 } }
          :done
        end
      end
      p ractors.map(&:take).uniq
    RUBY
  end

  private

  def sliced(slice = 0.001)
    with_scheduler do |scheduler|
      scheduler.time_slice = slice
      yield scheduler
    end
  end

  def spin(time = 0.02)
    stop = now + time
    nil until now > stop || (block_given? ? yield : @disturbed)
    true
  end

  def spin_until_another_runs
    done = nil
    fiber = Fiber.schedule { (nil until done) || done }
    done = :done
    fiber.value
  end

  # Whether the block ends before a fiber that is ready gets to run.
  def undisturbed?
    gate = Thread::Queue.new
    other = Fiber.schedule { @disturbed = gate.pop }
    gate << true
    yield
    !@disturbed
  ensure
    other.join
    @disturbed = false
  end
end
