# frozen_string_literal: true

require_relative "helper"
require "delegate"
require "stringio"

class TestBuiltinSchedulerGroup < BuiltinSchedulerTest
  def test_returns_the_value_once_the_members_have_ended
    assert_anywhere([[1, 2], :value]) do |log|
      log << Fiber.group do |group|
        group.schedule(1, 2) { |*arguments| sleep(0.001) && (log << arguments) }
        :value
      end
    end
  end

  def test_keywords
    assert_equal(2, in_thread { Fiber.group { |group| group.schedule(key: 2) { |key:| key }.value } })
  end

  def test_installs_a_scheduler_for_the_block_only
    in_thread do
      assert_predicate(Fiber.group { Fiber.scheduler }, :closed?)
      assert_nil Fiber.scheduler
      assert_raise(IOError) { Fiber.group { raise IOError } }
      assert_nil Fiber.scheduler
      assert_equal(:plain, Fiber.group { Fiber.schedule { sleep(0.001) && :plain } }.value)
    end
  end

  def test_schedule_with_no_scheduler_points_here
    in_thread { assert_raise_with_message(RuntimeError, /\ANo scheduler is available! .*Fiber\.group/) { Fiber.schedule { flunk } } }
  end

  def test_uses_the_scheduler_that_is_there
    with_scheduler(logging_scheduler) do |scheduler|
      Fiber.group { |group| group.schedule { nil } }
      assert_equal [[:fiber], false], [scheduler.calls, scheduler.closed?]
    end
  end

  def test_through_a_proxy
    with_scheduler(SimpleDelegator.new(Fiber::BuiltinScheduler.new)) do
      assert_equal [1, 2], Fiber.group(limit: 1) { |group| [1, 2].map { |n| group.schedule { sleep(0.001) && n } }.map(&:value) }
    end
  end

  def test_refuses_another_scheduler
    omit "the members run beside the light threads" if defined?(Thread::Light)
    other = Class.new { %i[block unblock io_wait kernel_sleep].each { |hook| define_method(hook) { |*| nil } } }.new
    with_scheduler(other) { assert_raise_with_message(FiberError, /needs the built-in scheduler/) { Fiber.group { flunk } } }
  end

  def test_no_member_outlives_the_block
    {
      IOError => proc { Fiber.group { |group| @linger.call(group) && raise(IOError) } },
      broken: proc { Fiber.group { |group| @linger.call(group) && (break :broken) } },
      thrown: proc { catch(:out) { Fiber.group { |group| @linger.call(group) && throw(:out, :thrown) } } },
      returned: -> { Fiber.group { |group| @linger.call(group) && (return :returned) } }
    }.each do |expected, leave|
      assert_anywhere([:ensured, expected]) do |log|
        @linger = ->(group) { linger(group, log) }
        log << outcome(&leave)
      end
    end
  end

  def test_timeout_in_the_block_and_after_it
    [true, false].each do |inside|
      assert_anywhere([:ensured, Timeout::Error]) do |log|
        log << outcome { Timeout.timeout(0.05) { Fiber.group { |group| linger(group, log) && inside && sleep } } }
      end
    end
  end

  def test_killing_the_owner
    [true, false].each do |inside|
      assert_like_threads(%i[ensured owner]) do
        log = []
        ready = Thread::Queue.new
        owner = Thread.new do
          Fiber.group { |group| linger(group, log) && ready.close && inside && sleep }
        ensure
          log << :owner
        end
        ready.pop
        owner.kill.join && log
      end
      assert_anywhere(%i[ensured owner]) do |log|
        Fiber.group do |outer|
          outer.schedule do
            Fiber.group { |group| linger(group, log) && inside && sleep }
          ensure
            log << :owner
          end.kill
        end
      end
    end
  end

  def test_signal_and_exit
    { "Process.kill(:TERM, $$); sleep" => :TERM, "exit 3" => 3 }.each do |ending, status|
      assert_process(<<~RUBY, %w[member owner], status:)
        begin
          Fiber.group do |group|
            group.schedule { begin; sleep; ensure; sleep 0.001; puts :member; end }
            group.schedule { #{ending} }
          end
        ensure
          puts :owner
        end
      RUBY
    end
  end

  def test_second_signal_ends_the_ensure_blocks
    assert_process(<<~RUBY, %w[hurried], status: :TERM)
      Fiber.group do |group|
        group.schedule do
          Process.kill(:TERM, $$)
          sleep
        ensure
          begin; Process.kill(:TERM, $$); sleep; ensure; puts :hurried; end
        end
      end
    RUBY
  end

  def test_first_error_cancels_the_others_and_the_block
    assert_anywhere([Fiber::Group::Cancel, :ensured, IOError]) do |log|
      log << outcome do
        Fiber.group do |group|
          failing = group.schedule { sleep(0.001) && raise(IOError) }
          group.schedule { ensuring(log) { sleep } }
          failing.value
        rescue Fiber::Group::Cancel => error
          log.unshift(error.class)
          raise
        end
      end
    end
  end

  def test_error_is_raised_although_the_block_ignores_its_cancellation
    assert_anywhere([IOError]) do |log|
      log << outcome do
        Fiber.group do |group|
          group.schedule { raise IOError }
        rescue Fiber::Group::Cancel
          :ignored
        end
      end
    end
  end

  def test_deferred_cancellation_does_not_leak
    assert_anywhere([:went_on, IOError]) do |log|
      Thread.handle_interrupt(Object => :never) do
        log << outcome { Fiber.group { |group| group.schedule { raise IOError } && (log << :went_on) } }
      end
      sleep 0
    end
  end

  def test_scheduling_during_cancellation
    { never: [FiberError], on_blocking: [] }.each do |timing, expected|
      assert_anywhere(expected) do |log|
        gate = Thread::Queue.new
        Fiber.group do |group|
          group.schedule do
            Thread.handle_interrupt(Object => timing) do
              Thread.handle_interrupt(Object => :never) { gate.pop }
              log << outcome { group.schedule { log << :ran } }
            end
          end
          break gate.close
        end
      end
    end
  end

  def test_rescued_error_is_not_printed
    assert_program("p outcome { Fiber.group { |group| group.schedule { raise IOError } } }", %w[IOError])
  end

  def test_errors_during_cancellation_are_printed
    assert_process(<<~RUBY, %w[IOError], /(?=.*from a member)(?=.*from the block)/m)
      p(outcome do
        Fiber.group do |group|
          group.schedule { begin; sleep; ensure; raise "from a member"; end }
          group.schedule { raise IOError }
        ensure
          raise "from the block"
        end
      end)
    RUBY
  end

  def test_interrupt_during_cancellation_comes_first
    with_scheduler do |scheduler|
      reported = []
      scheduler.on_error { |error| reported << error.class }
      gate = Thread::Queue.new
      owner = Fiber.schedule { outcome { Fiber.group { |group| hold(group, gate) && group.schedule { raise IOError } } } }
      owner.raise(IndexError)
      gate.close
      assert_equal [IndexError, [IOError]], [owner.value, reported]
    end
  end

  def test_error_of_the_block_is_the_cause_of_an_interrupt
    omit "since 4.0, Fiber#raise sets the cause itself" if RUBY_VERSION >= "4"
    with_scheduler do
      gate = Thread::Queue.new
      owner = Fiber.schedule { assert_raise(IndexError) { Fiber.group { |group| hold(group, gate) && raise(IOError) } } }
      owner.raise(IndexError)
      gate.close
      assert_kind_of IOError, owner.value.cause
    end
  end

  def test_nested_groups
    assert_anywhere([:ensured, :ensured, IOError]) do |log|
      log << outcome do
        Fiber.group do |outer|
          outer.schedule { Fiber.group { |inner| linger(inner, log) } }
          outer.schedule { Fiber.group { |inner| inner.schedule { sleep(0.001) && raise(IOError) } } }
          Fiber.group { |inner| linger(inner, log) }
        end
      end
    end
  end

  def test_limit
    assert_anywhere([1, 2, 2, 2, 2]) do |log|
      running = []
      gate = Thread::Queue.new
      Fiber.group(limit: 2) do |group|
        5.times do
          gate << true if running.size == 2
          group.schedule { (log << running.push(true).size) && gate.pop && running.pop }
        end
        gate.close
      end
    end
  end

  def test_members_schedule_members_at_the_limit
    assert_anywhere([15]) do |log|
      count = 0
      Fiber.group(limit: 2) do |group|
        visit = ->(depth) { group.schedule { (count += 1) && depth.positive? && 2.times { visit.call(depth - 1) } } }
        visit.call(3)
      end
      log << count
    end
  end

  def test_members_wait_for_their_own_members_at_the_limit
    [1, 2, 5].each do |limit|
      assert_anywhere([8]) do |log|
        Fiber.group(limit:) do |group|
          fibonacci = ->(n) { group.schedule { sleep(0) && n < 2 ? n : [n - 1, n - 2].map(&fibonacci).sum(&:value) } }
          log << fibonacci.call(6).value
        end
      end
    end
  end

  def test_member_of_an_inner_group_schedules_at_the_outer_limit
    assert_anywhere([:ran]) do |log|
      Fiber.group(limit: 1) { |outer| outer.schedule { Fiber.group { |inner| inner.schedule { outer.schedule { log << :ran } } } } }
    end
  end

  def test_giving_up_the_wait_for_a_place
    assert_anywhere([Timeout::Error, :ran]) do |log|
      Fiber.group(limit: 1) do |group|
        group.schedule { sleep }
        log << outcome { Timeout.timeout(0.01) { group.schedule { log << :too_early } } }
        group.cancel
        group.schedule { log << :ran }
      end
    end
  end

  def test_race
    assert_anywhere([nil, :ensured, :fast]) do |log|
      log << Fiber.group do |group|
        slow = linger(group, log)
        log << Fiber.join_any([slow], 0.001)
        Fiber.join_any([slow, group.schedule { sleep(0.001) && :fast }]).value.tap { group.cancel }
      end
    end
  end

  def test_join_any_returns_the_first_to_have_ended
    with_scheduler do
      late = Fiber.schedule { sleep 0.001 }
      early = Fiber.schedule { nil }
      assert_same early, Fiber.join_any([late.join, early])
      sleeper = Fiber.schedule { sleep 0.01 }
      assert_same sleeper, Thread.new { Fiber.join_any([sleeper, sleeper]) }.value
    end
  end

  def test_cancel_by_a_member_and_by_another_thread
    assert_anywhere(%i[ensured ensured]) do |log|
      Fiber.group { |group| linger(group, log) && group.schedule { group.cancel || (log << :survived) } }
      Fiber.group { |group| linger(group, log) && Thread.new { group.cancel }.join }
    end
  end

  def test_another_thread_schedules
    assert_anywhere([[[1], 2, :stored, true], :late]) do |log|
      own = Thread.current.native_thread_id
      Fiber.group do |group|
        member = Thread.new do
          Fiber[:key] = :stored
          group.schedule([1], key: 2) { |list, key:| [list, key, Fiber[:key], Thread.current.native_thread_id == own] }
        end
        log << member.value.value
        Thread.new { group.schedule { sleep(0.01) && (log << :late) } }.join
      end
    end
  end

  def test_another_thread_waits_for_a_place_and_may_give_up
    assert_anywhere([Timeout::Error, :first, :third]) do |log|
      gate = Thread::Queue.new
      Fiber.group(limit: 1) do |group|
        group.schedule { gate.pop || (log << :first) }
        log << Thread.new { outcome { Timeout.timeout(0.02) { group.schedule { log << :second } } } }.value
        third = Thread.new { group.schedule { log << :third } }
        gate.close
        third.join
      end
    end
  end

  def test_a_member_from_another_thread_fails_the_group
    assert_anywhere([IOError]) do |log|
      thread = nil
      log << outcome { Fiber.group { |group| (thread = Thread.new { outcome { group.schedule { raise IOError } } }) && sleep } }
      thread.join
    end
  end

  def test_bad_use
    in_thread do
      assert_raise(ArgumentError) { Fiber.group }
      [0, -1, -(2**70)].each { |limit| assert_raise_with_message(ArgumentError, /positive/) { Fiber.group(limit:) { flunk } } }
      assert_raise(TypeError) { Fiber.group(limit: 1.5) { flunk } }
      assert_raise(ArgumentError) { Fiber.group(size: 1) { flunk } }
      assert_raise(ArgumentError) { Fiber.join_any([]) }
      assert_raise(TypeError) { Fiber.join_any([1]) }
      assert_raise(FiberError) { Fiber.join_any([Fiber.current]) }
      ended = Fiber.group do |group|
        assert_raise(ArgumentError) { group.schedule }
        assert_raise(TypeError) { group.dup }
        group
      end
      assert_raise_with_message(FiberError, /has ended/) { ended.schedule { flunk } }
      assert_equal FiberError, Thread.new { outcome { ended.schedule { nil } } }.value
      assert_nil ended.cancel
    end
  end

  def test_in_an_enumerator
    assert_anywhere([1, 2, StopIteration]) do |log|
      values = Enumerator.new { |out| Fiber.group { |group| [1, 2].each { |n| out << group.schedule { sleep(0.001) && n }.value } } }
      3.times { log << outcome { values.next } }
    end
  end

  def test_failure_while_an_enumerator_is_suspended
    assert_anywhere([:undisturbed, IOError]) do |log|
      values = Enumerator.new { |out| Fiber.group { |group| out << group.schedule { sleep(0.001) && raise(IOError) } } }
      Fiber.join_any([values.next])
      log << :undisturbed << outcome { values.next }
    end
  end

  def test_failure_reaches_the_fiber_that_has_taken_an_enumerator_over
    assert_in_fibers(IOError) do
      gate = Thread::Queue.new
      values = Enumerator.new { |out| Fiber.group { |group| (out << group.schedule { gate.pop || raise(IOError) }) && sleep } }
      values.next
      heir = Fiber.schedule { outcome { values.next } }
      gate.close
      heir.value
    end
  end

  def test_abandoned_enumerator_ends_with_its_fiber
    log = []
    with_scheduler { Fiber.schedule { Enumerator.new { |out| Fiber.group { |group| out << linger(group, log) } }.next } }
    assert_equal [:ensured], log
  end

  def test_enumerators_share_the_scheduler_until_the_last_ends
    in_thread do
      short, long = [1, 3].map { |count| prefetch(1..count) }
      assert_equal [1, 1, StopIteration, 2, 3], [short.next, long.next, outcome { short.next }, long.next, long.next]
      assert_equal(:inner, Fiber.group { :inner })
      assert_not_nil Fiber.scheduler
      assert_equal [StopIteration, nil], [outcome { long.next }, Fiber.scheduler]
    end
  end

  def test_dropped_enumerator_ends_with_its_thread
    [proc {}, proc { Fiber.set_scheduler(:builtin) }].product([:itself.to_proc, ->(_) { raise IOError }]) do |prepare, finish|
      log = []
      outcome { in_thread { prepare.call.then { finish.call(Enumerator.new { |out| Fiber.group { |group| out << linger(group, log) } }.next) } } }
      assert_equal [:ensured], log
    end
    assert_process("p Enumerator.new { |out| Fiber.group { |group| group.schedule { sleep } && out << 1 } }.next", %w[1])
  end

  def test_enumerator_goes_on_in_another_fiber_while_the_scheduler_closes
    rest = with_scheduler do
      values = prefetch(1..4).tap(&:next)
      Fiber.schedule { sleep(0.001) && Array.new(4) { outcome { values.next } } }
    end
    assert_equal [2, 3, 4, StopIteration], rest.value
  end

  def test_heir_of_an_enumerator_keeps_its_members
    with_scheduler do
      gate = Thread::Queue.new
      values = Enumerator.new { |out| Fiber.group { |group| group.schedule { gate.pop }.then { |member| out << 1 << member.value } } }
      heir = Fiber.schedule { values.next && Fiber.schedule { values.next } }.value
      gate << 2
      assert_equal [2, StopIteration], [heir.value, outcome { values.next }]
    end
  end

  def test_enumerator_that_has_lost_its_members_says_so
    with_scheduler do
      values = Enumerator.new { |out| Fiber.group { |group| out << group.schedule { sleep } } }
      Fiber.schedule { values.next }.join
      assert_raise_with_message(FiberError, /suspended/) { values.next }
    end
  end

  def test_error_in_a_dropped_enumerator_is_reported
    [:call.to_proc, ->(body) { Fiber.schedule(&body) }].each do |runner|
      reported = []
      with_scheduler do |scheduler|
        scheduler.on_error { |error| reported << error.class }
        values = Enumerator.new { |out| Fiber.group { |group| out << group.schedule { sleep(0.001) && raise(IOError) } } }
        runner.call(proc { Fiber.join_any([values.next]) })
      end
      assert_equal [IOError], reported
    end
  end

  def test_failure_while_suspended_ends_the_next_wait_of_the_block
    assert_anywhere([IOError]) do |log|
      values = Enumerator.new { |out| Fiber.group { |group| (out << group.schedule { sleep(0.001) && raise(IOError) }) && sleep } }
      Fiber.join_any([values.next])
      log << outcome { values.next }
    end
  end

  def test_member_is_the_block_whatever_an_override_starts
    scheduler = Class.new(Fiber::BuiltinScheduler) do
      attr_reader :helper

      def fiber(*arguments, **keywords)
        @helper ||= super(&proc { sleep })
        super { sleep(0) && yield(*arguments, **keywords) }
      end
    end
    with_scheduler(scheduler.new) do |installed|
      member = Fiber.group { |group| group.schedule(1, key: 2) { |number, key:| sleep(0.001) && [number, key] } }
      assert_equal [false, true, [1, 2]], [member.alive?, installed.helper.alive?, member.value]
      assert_raise(IOError) { Fiber.group { |group| group.schedule { raise IOError } } }
      installed.helper.kill
    end
  end

  def test_override_that_starts_nothing_gives_the_place_back
    scheduler = Class.new(Fiber::BuiltinScheduler) { def fiber(refuse) = refuse ? raise(IOError) : super }
    with_scheduler(scheduler.new) do
      assert_equal([IOError, :ran], Fiber.group(limit: 1) { |group| [true, false].map { |refuse| outcome { group.schedule(refuse) { :ran }.value } } })
    end
  end

  def test_interrupt_of_a_member_fails_the_group
    with_scheduler do
      owner = Fiber.schedule { assert_raise(Interrupt) { Fiber.group { |group| group.schedule { raise Interrupt } } } }
      assert_kind_of Interrupt, owner.value
    end
  end

  def test_in_a_trap_handler
    ["", "Fiber.set_scheduler(:builtin)"].each do |prelude|
      assert_process(<<~RUBY, %w[42])
        #{prelude}
        queue = Thread::Queue.new
        trap(:USR1) { queue << Fiber.group { |group| group.schedule { sleep 0.001; 42 }.value } }
        Thread.new { sleep 0.01; Process.kill(:USR1, $$); sleep }
        p queue.pop
      RUBY
    end
  end

  def test_fork
    assert_process(<<~RUBY, ["FiberError", "child left", "from a member", "ensured", "parent left"])
      parent = $$
      Fiber.group(limit: 2) do |group|
        group.schedule { begin; sleep; ensure; puts :ensured; end }
        next p(outcome { group.schedule { nil } }) unless (child = fork)

        Process.wait(child)
        group.schedule { Process.wait(fork { puts Fiber.group { |own| own.schedule { "from a member" }.value } }) }.join
        group.cancel
      end
      puts $$ == parent ? "parent left" : "child left"
    RUBY
  end

  def test_keeps_no_finished_members
    assert_process(<<~RUBY, %w[true])
      Fiber.group(limit: 10) do |group|
        5000.times { group.schedule { sleep 0 } }
        GC.start
        p ObjectSpace.each_object(Fiber).count < 100
      end
    RUBY
  end

  def test_gc_stress_and_compaction
    assert_process(<<~RUBY, %w[kept])
      begin
        GC.stress = true
        Fiber.group(limit: 2) do |group|
          group.schedule { Fiber.group { |inner| inner.schedule { sleep } } }
          group.schedule do
            sleep 0
            GC.stress = false
            GC.verify_compaction_references(expand_heap: true, toward: :empty) if GC.respond_to?(:compact)
            raise IOError, "kept"
          end
          group.schedule { sleep }
        end
      rescue IOError => error
        puts error.message
      end
    RUBY
  end

  def test_dump_shows_a_tree
    needs_method(Fiber::BuiltinScheduler, :dump)
    with_scheduler do |scheduler|
      Fiber.group do |outer|
        outer.schedule { Fiber.group { |inner| inner.schedule { sleep } } }
        scheduler.dump(StringIO.new(text = +""))
        assert_equal([[2, "::Group"], [4, nil], [6, "::Group"], [8, nil]], text.scan(/^( +)#<Fiber(::Group)?:0x/).map { [_1.size, _2] })
        outer.cancel
      end
    end
  end

  private

  # The block fills a log: with no scheduler, in the main program, and in fibers.
  def assert_anywhere(expected, &body)
    assert_like_threads(expected) { [].tap(&body) }
    assert_equal expected, with_scheduler { [].tap(&body) }, "in the main program"
  end

  def linger(group, log) = group.schedule { ensuring(log) { sleep } }

  def prefetch(items)
    Enumerator.new do |out|
      queue = Thread::SizedQueue.new(1)
      Fiber.group do |group|
        group.schedule { items.each { |item| queue << item } && queue.close }
        while (item = queue.pop) do out << item end
      end
    end
  end

  def hold(group, gate) = group.schedule { Thread.handle_interrupt(Object => :never) { gate.pop } }

  def ensuring(log)
    yield
  ensure
    sleep 0.001
    log << :ensured
  end
end
