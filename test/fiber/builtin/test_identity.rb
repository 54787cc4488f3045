# frozen_string_literal: true

require_relative "identity_helper"

# To the code inside it, and to whoever it gives Thread.current, a scheduled fiber is a thread.
class TestBuiltinSchedulerIdentity < IdentityTest
  def test_thread_of_a_fiber
    with_scheduler do
      asked_first = Fiber.schedule { sleep(0.001) && Thread.current }
      assert_same asked_first.thread, asked_first.value
      assert Fiber.schedule { Fiber.current.thread.equal?(Thread.current) }.value
      assert Fiber.schedule { Fiber.new { Fiber.current.thread }.resume.equal?(Thread.current) }.value
      assert_same Thread.current, Fiber.current.thread
      assert_equal([false, :done], Fiber.schedule { :done }.thread.then { |thread| [thread.status, thread.value] })
      assert_nil Fiber.schedule { sleep }.tap { |fiber| fiber.thread.kill }.value
    end
    assert_same Thread.current, Fiber.new { nil }.thread
  end

  def test_each_task_has_one_of_its_own
    assert_like_threads([[Thread], 3, [1]]) do
      seen = Array.new(3) do
        start do
          [Thread.current, sleep(0.001) && Thread.current, Fiber.blocking { Thread.current }, Fiber.new(blocking: true) { Thread.current }.resume,
           Enumerator.new { |out| out << Fiber.new { Thread.current }.resume }.next, Fiber.new { Thread.current }.transfer]
        end
      end.map(&:value)
      [seen.flatten.map(&:class).uniq, (seen.flatten - [Thread.current]).uniq.size, seen.map { |threads| threads.uniq.size }.uniq]
    end
  end

  def test_the_main_program_keeps_the_real_one
    in_thread do
      real = Thread.current
      listed = Thread.list
      scheduler = Fiber.set_scheduler(:builtin)
      own, seen, added = Fiber.schedule { [Thread.current, scheduler.thread, Thread.list - listed - [Thread.current]] }.value
      assert_equal [real, real, real, real, []], [Thread.current, Fiber.new { Thread.current }.resume, scheduler.thread, seen, added]
      assert_not_same real, own
    end
  end

  def test_another_scheduler_changes_nothing
    require_relative "../scheduler"
    with_scheduler(Scheduler.new) do
      seen = nil
      Fiber.schedule { seen = Thread.current }
      assert_same Thread.current, seen
    end
  end

  def test_an_enumerator_is_of_the_task_that_resumes_it
    assert_in_fibers([true] * 3) do
      threads = Enumerator.produce { Thread.current }
      Array.new(3) { start { threads.next.equal?(Thread.current) }.value }
    end
  end

  def test_compiled_code_follows_the_task
    omit "no YJIT" unless defined?(RubyVM::YJIT)
    program = <<~RUBY
      def me = Thread.current
      def around_a_wait = [Thread.current, sleep(0) && Thread.current, me]
      Fiber.set_scheduler(nil)
      real = Array.new(50) { around_a_wait }.last.first
      Fiber.set_scheduler(:builtin)
      seen = Array.new(20) { Fiber.schedule { Array.new(50) { around_a_wait }.flatten.uniq } }.map(&:value)
      p RubyVM::YJIT.enabled?, seen.map(&:size).uniq, (seen.flatten - [real]).uniq.size, me.equal?(real)
    RUBY
    [1, 30].each { |calls| assert_program(program, %w[true [1] 20 true], env: { "RUBYOPT" => "--yjit-call-threshold=#{calls}" }) }
  end

  def test_thread_variables_and_instance_variables
    assert_like_threads([[[nil, 0, 0, [:user], 0], [nil, 1, 1, [:user], 1]], nil, false]) do
      Thread.current.thread_variable_set(:parent, true)
      seen = Array.new(2) do |user|
        start do
          me = Thread.current
          me.thread_variable_set(:user, me.instance_variable_set(:@user, user))
          sleep 0.001
          [me.thread_variable_get(:parent), me.thread_variable_get(:user), Fiber.new { Thread.current.thread_variable_get(:user) }.resume,
           me.thread_variables, me.instance_variable_get(:@user)]
        end
      end
      [seen.map(&:value), Thread.current.thread_variable_get(:user), Thread.current.thread_variable?(:user)]
    end
  end

  def test_locals_from_inside_and_outside
    assert_like_threads([[1, 1, true, true, KeyError, 1], [nil, 2, 3, nil]]) do
      gate = Thread::Queue.new
      thread = launch do
        Thread.current[:own] = 1
        [gate.pop, Thread.current[:given], Thread.current.thread_variable_get(:given), Fiber.new { Thread.current[:own] }.resume]
      end
      seen = elsewhere do
        thread[:given] = 2
        thread.thread_variable_set(:given, 3)
        [thread[:own], thread.fetch(:own), thread.key?(:own), thread.keys.include?(:own),
         outcome { thread.fetch(:none) }, Bug::Scheduler.thread_local(thread, :own)]
      end
      gate.close
      [seen, thread.value]
    end
  end

  def test_locals_are_those_of_the_fiber_that_the_task_is_in
    assert_like_threads(%i[inner outer]) do
      gate = Thread::Queue.new
      thread = launch { (Thread.current[:where] = :outer) && Fiber.new { (Thread.current[:where] = :inner) && gate.pop }.resume }
      [thread[:where], gate.close && thread.join[:where]]
    end
  end

  def test_freezing_one_leaves_the_rest
    assert_like_threads([FrozenError, FrozenError, 1]) do
      [launch { Thread.current.freeze[:key] = 1 }, launch { Thread.current.freeze.thread_variable_set(:key, 1) },
       launch { Thread.current[:key] = 1 }].map { |thread| outcome { thread.value } }
    end
  end

  def test_name_and_inspect
    assert_like_threads([nil, "worker", nil, true, true, ArgumentError]) do
      seen = with_parked do |thread|
        [thread.name, (thread.name = "worker") && thread.name, Thread.current.name, thread.inspect.match?(/\A#<Thread:0x\h+@worker .*sleep/), thread]
      end
      thread = seen.pop
      seen << thread.to_s.end_with?(" dead>") << outcome { thread.name = "a\0" }
    end
  end

  def state(thread) = [thread.status, thread.alive?, thread.stop?]

  def test_status_through_a_life
    assert_like_threads([["run", true, false], ["sleep", true, true], ["sleep", true, true],
                         [false, false, true], [nil, false, true], [false, false, true]]) do
      failed = launch { raise "failed" }
      outcome { failed.join }
      [state(Thread.current), *with_parked { |thread, gate| [state(thread), elsewhere { state(thread) }, gate.close && state(thread.join)] },
       state(failed), state(launch { sleep }.kill.join)]
    end
  end

  def test_status_in_each_kind_of_wait
    assert_like_threads(["sleep"]) do
      mutex = Thread::Mutex.new.lock
      [-> { sleep }, -> { sleep 600 }, -> { pipe.first.read }, -> { mutex.lock },
       -> { IO.select([pipe.first]) }, -> { Fiber.new { sleep }.resume }].map do |wait|
        thread = launch(&wait)
        thread.status.tap { thread.kill.join }
      end.uniq
    end
  end

  def test_a_killed_task_is_aborting_in_its_ensure_blocks
    assert_like_threads([%w[aborting aborting], false]) do
      seen = nil
      thread = launch do
        sleep
      ensure
        seen = [Thread.current.status, sleep(0.001) && Thread.current.status]
      end
      thread.kill.join
      [seen, thread.status]
    end
  end

  def test_backtrace
    assert_frames([%w[pop parked], %w[pop parked], %w[parked], true, nil, nil]) do
      labels = ->(thread, *range) { thread.backtrace_locations(*range).map(&:base_label) }
      ended = launch { nil }.join
      with_parked do |thread|
        [labels.call(thread, 0, 2), elsewhere { labels.call(thread, 0..1) }, labels.call(thread, 1, 1), thread.backtrace[1].end_with?("#parked'"),
         ended.backtrace, ended.backtrace_locations]
      end
    end
  end

  def test_its_own_backtrace_and_that_of_a_resumed_fiber
    assert_frames([true, %w[pop parked]]) do
      gate = Thread::Queue.new
      thread = launch { Fiber.new { parked(gate) }.resume }
      [Thread.current.backtrace.drop(2) == caller, thread.backtrace_locations(0, 2).map(&:base_label)].tap { gate.close && thread.join }
    end
  end

  { the_same_thread: ->(&action) { action.call }, another_thread: ->(&action) { Thread.new(&action).value } }.each do |place, from|
    define_method("test_raise_from_#{place}") do
      assert_like_threads([[RuntimeError, "text"], [ArgumentError, "ArgumentError"], [IOError, "text"], :untouched]) do
        with_parked do |bystander, gate|
          [["text"], [ArgumentError], [IOError, "text"]].map do |arguments|
            thread = launch { sleep }
            from.call { thread.raise(*arguments) }
            assert_raise(RuntimeError, ArgumentError, IOError) { thread.join }.then { |error| [error.class, error.message] }
          end << ((gate << :untouched) && bystander.value)
        end
      end
    end

    define_method("test_kill_from_#{place}") do
      kills = [*%i[kill terminate exit].map(&:to_proc), Thread.method(:kill), Bug::Scheduler.method(:kill_thread)]
      assert_like_threads([[true, nil, :cleaned]] * 5) do
        kills.map do |kill|
          cleaned = nil
          thread = launch do
            sleep
          ensure
            cleaned = sleep(0.001) && :cleaned
          end
          [from.call { kill.call(thread) }.equal?(thread), thread.value, cleaned]
        end
      end
    end

    define_method("test_wakeup_from_#{place}") do
      mutex = Thread::Mutex.new
      waits = [-> { sleep }, -> { sleep 600 }, -> { Thread.stop }, -> { mutex.synchronize { mutex.sleep } }]
      waits.product([:wakeup.to_proc, :run.to_proc, Bug::Scheduler.method(:wake_thread)]) do |wait, wake|
        assert_like_threads([true, :woke]) do
          thread = launch { wait.call.then { :woke } }
          [from.call { wake.call(thread) }.equal?(thread), thread.value]
        end
      end
    end

    define_method("test_join_and_value_from_#{place}") do
      assert_like_threads([nil, nil, TypeError, true, :item, :item, ArgumentError]) do
        failing = launch { sleep(0.001) && raise(ArgumentError) }
        with_parked do |thread, gate|
          from.call do
            [thread.join(0), thread.join(0.001), outcome { thread.join("1") }, (gate << :item) && thread.join.equal?(thread), thread.value, thread.value,
             outcome { failing.value }]
          end
        end
      end
    end
  end

  def test_wakeup_ends_no_other_wait
    assert_like_threads([[true] * 3, [:item, "x", :item]]) do
      reader, writer = pipe
      with_parked do |first, gate|
        threads = [first, launch { reader.read(1) }, launch { first.value }].each(&:wakeup)
        sleep 0.005
        [threads.map(&:alive?), (gate << :item) && writer.write("x") && threads.map(&:value)]
      end
    end
  end

  def test_calls_on_one_that_has_ended
    assert_like_threads([nil, true, ThreadError, ThreadError, nil, :result]) do
      thread = launch { :result }.join
      [thread.raise("late"), thread.kill.equal?(thread), outcome { thread.wakeup }, outcome { thread.run }, Bug::Scheduler.wake_thread(thread), thread.value]
    end
  end

  def test_calls_on_itself
    assert_like_threads([ThreadError, ArgumentError, [[nil, :cleaned]] * 3]) do
      exits = [-> { Thread.exit }, -> { Thread.current.kill }, -> { Fiber.new { Thread.exit }.resume }].map do |leave|
        cleaned = nil
        thread = launch do
          leave.call
          :went_on
        ensure
          cleaned = :cleaned
        end
        [thread.value, cleaned]
      end
      [outcome { Thread.current.join }, outcome { Thread.current.raise(ArgumentError) }, exits]
    end
  end

  def test_a_watchdog_interrupts_computation
    assert_like_threads([ArgumentError, nil]) do
      [->(thread) { thread.raise(ArgumentError) }, :kill.to_proc].map do |action|
        start do
          Thread.new(Thread.current, &action)
          limit = now + 10
          nil while now < limit
          :finished
        end.value
      end
    end
  end

  def test_pending_interrupts
    assert_like_threads([false, true, false, ArgumentError, true]) do
      gate = Thread::Queue.new
      inside = nil
      thread = launch { Thread.handle_interrupt(ArgumentError => :never) { inside = gate.pop && Thread.pending_interrupt? } && sleep }
      [thread.pending_interrupt?, thread.raise(ArgumentError) || thread.pending_interrupt?, Thread.current.pending_interrupt?,
       (gate << true) && outcome { thread.value }, inside]
    end
  end

  def test_report_on_exception_is_for_one_task
    assert_program(<<~RUBY, %w[true false], /\A(?!.*quiet).*terminated with exception.*loud/m)
      fibers = [Fiber.schedule { Thread.current.report_on_exception = false; raise "quiet" }, Fiber.schedule { p Thread.current.report_on_exception; raise "loud" }]
      Thread.report_on_exception = false
      Fiber.schedule { p Thread.current.report_on_exception }
      fibers.each { |fiber| outcome { fiber.join } }
    RUBY
  end

  def test_priority_group_and_native_id
    assert_like_threads([0, 2, 0, true, true, nil]) do
      ended = launch { nil }.join
      with_parked do |thread|
        [thread.priority, (thread.priority = 2) && thread.priority, Thread.current.priority, thread.group.equal?(ThreadGroup::Default),
         !thread.respond_to?(:native_thread_id) || thread.native_thread_id.is_a?(Integer),
         (ended.native_thread_id if ended.respond_to?(:native_thread_id))]
      end
    end
  end

  def test_thread_groups
    assert_like_threads_or_refused([true, true, true]) do
      group = ThreadGroup.new
      inherited = launch { group.add(Thread.current) && [Thread.current.group, Thread.new { Thread.current.group }.value] }.value
      [*inherited.map { |it| it.equal?(group) }, Thread.current.group.equal?(ThreadGroup::Default)]
    end
    assert_like_threads([ThreadError] * 2) do
      with_parked { |thread| [ThreadGroup.new.enclose, ThreadGroup.new.freeze].map { |group| outcome { group.add(thread) } } }
    end
  end

  def test_the_group_of_the_real_thread_is_inherited
    in_thread do
      group = ThreadGroup.new.add(Thread.current).enclose
      Fiber.set_scheduler(:builtin)
      seen = Fiber.schedule { [Thread.current.group, Thread.new { Thread.current.group }.value, outcome { ThreadGroup.new.add(Thread.current) }] }.value
      assert_equal [group, group, ThreadError], seen
    end
  end

  # Also catches a method that Thread gains later.
  def test_no_method_crashes_in_any_state
    assert_program(<<~RUBY, %w[true])
      require "-test-/builtin_scheduler"
      require "objspace"
      Thread.report_on_exception = false
      scheduler.on_error { nil }
      arguments = { "[]": [:a], "[]=": [:a, 1], fetch: [:a, 1], key?: [:a], thread_variable?: [:a], thread_variable_get: [:a], thread_variable_set: [:a, 1],
                    "name=": ["a"], "priority=": [1], "abort_on_exception=": [false], "report_on_exception=": [false], join: [0],
                    set_trace_func: [nil], add_trace_func: [proc {}], raise: [ThreadError] }
      calls = Thread.instance_methods(false).map { |name| ->(thread) { thread.send(name, *arguments[name]) } } + [
        ->(thread) { Bug::Scheduler.profile(thread) }, ->(thread) { Bug::Scheduler.calls_of(thread) { sleep 0 } }, ->(thread) { Bug::Scheduler.swap_specific(thread, 1) },
        ->(thread) { ThreadGroup.new.add(thread).list }, ->(thread) { ObjectSpace.memsize_of(thread) }, ->(thread) { ObjectSpace.dump(thread) },
        ->(thread) { ObjectSpace.reachable_objects_from(thread) }, ->(thread) { TracePoint.new(:line) {}.enable(target_thread: thread) { sleep 0 } }
      ]
      take = ->(&rest) { thread = nil; Fiber.schedule { thread = Thread.current; rest.call }; thread }
      check = lambda do |threads|
        GC.start
        calls.zip(threads) { |call, thread| begin; call.call(thread); rescue ThreadError, NotImplementedError; end }
      end
      calls.each { |call| begin; call.call(take.call { sleep 0.001 }); rescue ThreadError, NotImplementedError; end }
      check.call(calls.map { take.call {} })
      check.call(Thread.new { Fiber.set_scheduler(:builtin); calls.map { take.call { sleep 0 } } }.value)
      gate = Thread::Queue.new
      waiting = calls.map { take.call { gate.pop } }
      pid = fork { check.call(waiting); exit!(waiting.none?(&:alive?)) }
      gate.close
      p Process.wait2(pid).last.success?
    RUBY
  end

  def test_it_cannot_be_started_or_copied
    assert_like_threads([ThreadError, TypeError]) { [outcome { Thread.current.send(:initialize) { nil } }, outcome { Thread.current.dup }] }
  end

  def test_it_is_made_on_first_use_and_collected_with_its_task
    assert_program(<<~RUBY, %w[0 true true])
      count = -> { ObjectSpace.each_object(Thread).count }
      payload = Class.new
      gate = Thread::Queue.new
      before = count.call
      200.times { Fiber.schedule { Timeout.timeout(600) { Thread::Mutex.new.synchronize { gate.pop } } } }
      p count.call - before
      200.times { Fiber.schedule { Thread.current.thread_variable_set(:kept, payload.new); gate.pop } }
      GC.start
      p ObjectSpace.each_object(payload).count == 200
      gate.close
      scheduler.run
      2.times { GC.start }
      p count.call + ObjectSpace.each_object(payload).count < 40
    RUBY
  end

  def test_it_keeps_what_it_holds_through_every_kind_of_gc
    assert_program(<<~RUBY, %w[true true])
      collect = lambda do
        3.times { GC.start(full_mark: false); Array.new(1000) { +"junk" } }
        GC.verify_internal_consistency
        GC.verify_compaction_references(expand_heap: true, toward: :empty) if GC.respond_to?(:compact)
      end
      gate = Thread::Queue.new
      threads = []
      20.times { |number| Fiber.schedule { threads << Thread.current; gate.pop; [Thread.current.equal?(threads[number]), number.to_s] } }
      collect.call
      threads.each_with_index { |thread, number| thread.name, thread[:a] = Array.new(2) { number.to_s }; thread.thread_variable_set(:a, number.to_s) }
      collect.call
      gate.close
      scheduler.close
      collect.call
      p threads.all? { it.value.first }
      p threads.map { [it.name, it[:a], it.thread_variable_get(:a), it.value.last].uniq } == Array.new(20) { [it.to_s] }
    RUBY
  end

  { a_fiber: "scheduler.thread.raise('for main'); gate.pop", a_blocking_fiber: "Fiber.blocking { scheduler.thread.raise('for main') }; gate.pop",
    a_thread_past_a_blocking_fiber: "Fiber.blocking { Thread.new { scheduler.thread.raise('for main') }; gate.pop }" }.each do |name, code|
    define_method("test_raise_on_the_real_thread_from_#{name}") do
      assert_program(<<~RUBY, ["for main", "fiber"])
        gate = Thread::Queue.new
        Fiber.schedule { sleep 0; #{code}; puts "fiber" }
        begin; scheduler.run; rescue => error; puts error.message; end
        gate.close
      RUBY
    end
  end

  def test_a_timeout_inside_a_blocking_section
    assert_like_threads(Timeout::Error) { outcome { Fiber.blocking { Timeout.timeout(0.005) { sleep } } } }
  end

  def test_timeout_of_a_blocking_fiber_that_is_parked_on_a_mutex
    assert_program <<~RUBY, %w[Timeout::Error main]
      mutex, gate = Mutex.new, Queue.new
      Fiber.schedule { mutex.synchronize { gate.pop } }
      Fiber.schedule do
        Fiber.blocking { Timeout.timeout(0.02) { mutex.lock } }
      rescue => error
        puts error.class
        gate.close
      end
      scheduler.run
      puts "main"
    RUBY
  end

  def test_a_kill_drops_the_errors_that_are_queued_behind_it
    holder, file = closing(Array.new(2) { File.open(__FILE__) })
    holder.flock(File::LOCK_SH)
    assert_like_threads([[:cleaned]] * 2) do
      [-> { sleep }, -> { file.flock(File::LOCK_EX) }].map do |wait|
        log = []
        thread = nil
        strand = start do
          thread = Thread.current
          outcome do
            wait.call
          ensure
            sleep(0.001) && (log << :cleaned)
          end
          log << :survived
        end
        thread.kill.raise(IOError)
        strand.value || log
      end
    end
  end

  def test_reading_does_not_make_it
    assert_program(<<~RUBY, %w[1])
      reader, writer = IO.pipe
      writer.write("ab")
      Fiber.schedule { reader.sysread(1) && reader.readpartial(1) && p(ObjectSpace.each_object(Thread).count) }
    RUBY
  end

  def test_waking_the_main_thread_leaves_a_blocking_fiber_asleep
    assert_program(<<~RUBY, %w[slept woken])
      Fiber.schedule do
        sleep 0
        Fiber.blocking { due = now + 0.05; Thread.new { Thread.main.wakeup }; sleep 0.05; puts(now >= due ? "slept" : "early") }
      end
      Fiber.new { sleep }.resume
      puts "woken"
    RUBY
  end
end
