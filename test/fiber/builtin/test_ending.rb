# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerEnding < BuiltinSchedulerTest
  CLEANER = "Fiber.schedule { begin; sleep; ensure sleep 0.01; puts 'cleaned'; end }\n"

  def test_a_fiber_error_is_printed_and_fails_the_program
    assert_program(<<~RUBY, %w[sibling], /terminated with exception.*first.*terminated with exception.*second.*first/m, status: 1)
      Fiber.schedule { raise "first" }
      Fiber.schedule { sleep 0.01; raise "second" }
      Fiber.schedule { sleep 0.02; puts "sibling" }
    RUBY
  end

  def test_close_raises_the_first_error_after_the_rest_have_finished
    with_scheduler do |scheduler|
      finished = false
      %w[first second].each { |message| Fiber.schedule { raise message } }
      Fiber.schedule { finished = sleep(0.01) }
      assert_raise_with_message(RuntimeError, "first") { scheduler.close }
      assert_equal [true, true], [finished.is_a?(Integer), scheduler.closed?]
    end
  end

  def test_only_the_first_error_is_kept
    error = Class.new(StandardError)
    with_scheduler do |scheduler|
      500.times { Fiber.schedule { raise error } }
      GC.start
      assert_operator ObjectSpace.each_object(error).count, :<, 50
      assert_raise(error) { scheduler.close }
    end
  end

  def test_an_interrupt_that_the_program_raises_ends_one_fiber
    assert_program("Fiber.schedule { raise Interrupt }; sleep 0; puts :main", %w[main], /terminated with exception/, status: 1)
  end

  def test_collecting_an_unclosed_scheduler_leaves_the_others_on
    assert_program(<<~RUBY, %w[true FiberError])
      hook = TracePoint.new(:thread_end) { Fiber.set_scheduler(:builtin) }
      hook.enable(target_thread: nil) { 20.times { Thread.new {}.join } }
      Fiber.new { 3.times { GC.start } }.resume
      p ObjectSpace.each_object(Fiber::BuiltinScheduler).count < 21
      sleeper = Fiber.schedule { sleep 0.001 }
      p outcome { sleeper.transfer }
    RUBY
  end

  def test_report_on_exception
    assert_program("Thread.report_on_exception = false; Fiber.schedule { raise }; scheduler.close rescue puts 'raised'", %w[raised])
  end

  def test_abort_on_exception
    assert_program("#{CLEANER}Thread.abort_on_exception = true; Fiber.schedule { sleep 0.01; raise 'boom' }", %w[cleaned], /boom/, status: 1)
  end

  def test_an_error_or_exit_in_the_main_program_cancels
    assert_program("#{CLEANER}raise 'boom'", %w[cleaned], /boom/, status: 1)
    assert_program("#{CLEANER}exit 7", %w[cleaned], status: 7)
  end

  def test_exit_in_a_fiber_reaches_the_main_program
    assert_program("#{CLEANER}Fiber.schedule { sleep 0.01; exit 7 }", %w[cleaned], status: 7)
    assert_program("begin; Fiber.schedule { exit 7 }; rescue SystemExit; puts 'rescued'; end", %w[rescued])
  end

  def test_signals_cancel_however_the_scheduler_is_run
    ["", "scheduler.run", "scheduler.close"].each do |ending|
      assert_program("#{CLEANER}Fiber.schedule { sleep 0.01; Process.kill(:TERM, $$); sleep }; #{ending}", %w[cleaned], status: :TERM)
    end
  end

  def test_a_signal_is_not_raised_in_a_computing_fiber
    assert_program(<<~RUBY, %w[cleaned], /Interrupt/, status: :INT)
      trap(:INT, "DEFAULT")
      #{CLEANER}
      Fiber.schedule do
        Process.kill(:INT, $$)
        loop {}
      rescue Exception
        puts "swallowed"
      end
    RUBY
  end

  def test_trap_handlers_run_in_the_main_program_and_nothing_else_does
    assert_program(<<~RUBY, %w[true computed bystander])
      main = Fiber.current
      handled = false
      trap(:USR1) { p Fiber.current == main; handled = true }
      Fiber.schedule { sleep 0; puts "bystander" }
      Fiber.schedule { Process.kill(:USR1, $$); nil until handled; puts "computed" }
    RUBY
  end

  def test_a_second_signal_cuts_ensure_blocks_short
    assert_program(<<~RUBY, %w[cleaning outer], status: :TERM)
      Fiber.schedule do
        begin
          Process.kill(:TERM, $$)
          sleep
        ensure
          puts "cleaning"
          Process.kill(:TERM, $$)
          sleep
        end
      ensure
        puts "outer"
        sleep
      end
    RUBY
  end

  def test_fibers_that_restart_themselves_do_not_keep_the_program
    assert_program(<<~RUBY, [], /scheduler is closing/, status: 3)
      def supervise = Fiber.schedule { begin; sleep; ensure supervise; end }
      supervise
      exit 3
    RUBY
  end

  def test_closing_from_a_trap_handler
    assert_program(<<~RUBY, %w[finished true])
      trap(:USR1) { scheduler.close }
      Fiber.schedule { sleep 0.01; Process.kill(:USR1, $$); sleep 0.01; puts "finished" }
      scheduler.run
      p scheduler.closed?
    RUBY
  end

  def test_a_scheduler_set_in_at_exit_runs
    assert_program("at_exit { Fiber.set_scheduler(:builtin); Fiber.schedule { sleep 0.01; puts 'ran' } }", %w[ran])
  end

  def test_another_threads_fibers_are_cancelled_at_exit
    assert_program("thread = Thread.new { Fiber.set_scheduler(:builtin); #{CLEANER} }; Thread.pass until thread.stop?", %w[cleaned])
  end

  def test_thread_raise_and_kill_cancel
    { ->(thread) { thread.raise(ArgumentError) } => ArgumentError, :kill.to_proc => nil }.each do |action, result|
      [-> { sleep }, -> { loop { nil } }, -> { Fiber.blocking { sleep } }].each do |work|
        log = Thread::Queue.new
        thread = Thread.new do
          Thread.current.report_on_exception = false
          Fiber.set_scheduler(:builtin)
          Fiber.schedule do
            Thread::Queue.new.pop(timeout: 60)
          ensure
            log << (sleep(0.001) && :cleaned)
          end
          Fiber.schedule { sleep(0.001) && (log << :started) && work.call }
        end
        log.pop
        action.call(thread)
        assert_equal [result, :cleaned], [outcome { thread.value }, log.pop(true)]
      end
    end
  end

  def test_an_interrupted_run_can_be_resumed
    with_scheduler do |scheduler|
      queue = Thread::Queue.new
      seen = nil
      Fiber.schedule { seen = queue.pop }
      assert_raise(Timeout::Error) { Timeout.timeout(0.01) { scheduler.run } }
      queue << :item
      scheduler.run
      assert_equal :item, seen
    end
  end

  def test_an_override_of_close_that_skips_ours
    cleaned = false
    scheduler = Fiber::BuiltinScheduler.new
    def scheduler.close = nil
    with_scheduler(scheduler) do
      Fiber.schedule do
        sleep
      ensure
        cleaned = true
      end
    end
    assert_equal [true, true], [cleaned, scheduler.closed?]
  end

  def test_deadlock_says_what_each_fiber_waits_for
    assert_program(<<~RUBY, %w[cleaned], /Deadlock.*waits for queue.*-:3:.*waits for lock.*-:4:/m, status: 1)
      mutex = Thread::Mutex.new
      queue = Thread::Queue.new
      Fiber.schedule { mutex.synchronize { begin; queue.pop; ensure puts "cleaned"; end } }
      Fiber.schedule { mutex.synchronize {} }
    RUBY
  end

  def test_deadlock_across_threads_and_again_in_ensure
    assert_program(<<~RUBY, [], /Deadlock/, status: 1)
      thread = Thread.new { Thread::Queue.new.pop }
      Fiber.schedule { begin; thread.join; ensure Thread::Queue.new.pop; end }
    RUBY
  end

  def test_deadlock_after_another_thread_woke_many_fibers
    assert_program(<<~RUBY, %w[50], /Deadlock/, status: 1)
      queue = Thread::Queue.new
      woken = 0
      50.times { Fiber.schedule { woken += 1 while queue.pop } }
      Fiber.schedule { begin; Thread::Queue.new.pop; ensure p woken; end }
      main = Thread.current
      Thread.new { Thread.pass until main.stop?; 50.times { queue << true }; Thread::Queue.new.pop }
    RUBY
  end

  def test_blocking_the_main_program_on_its_own_fibers_says_what_to_do
    assert_program(<<~RUBY, [], /Deadlock.*blocked outside its scheduler.*Fiber\.schedule/m, status: 1)
      queue = Thread::Queue.new
      Fiber.schedule { sleep 0.01; queue << 1 }
      Fiber.blocking { queue.pop }
    RUBY
  end

  {
    blocking: ["entered = true; Fiber.blocking { sleep }", "Thread.main.stop?"],
    stopped: ["entered = true; Thread.stop", "Thread.main.stop?"],
    traced: ["TracePoint.new(:c_call) { entered = true; 10_000.times {} }.enable { rand while true }", "true"]
  }.each do |state, (code, ready)|
    define_method(:"test_signal_reaches_the_main_program_past_a_#{state}_fiber") do
      assert_program <<~RUBY, ["main"], status: :TERM
        entered = false
        Thread.new { Thread.pass until entered && #{ready}; Process.kill(:TERM, $$); sleep }
        Fiber.schedule { sleep 0; begin; #{code}; rescue Exception; puts "fiber"; end }
        begin; scheduler.run; ensure; puts "main"; end
      RUBY
    end
  end

  def test_main_program_closes_the_io_of_a_blocking_fiber_that_it_interrupted
    assert_program <<~RUBY, %w[IOError closed]
      reader, _writer = IO.pipe
      entered = false
      Thread.new { Thread.pass until entered && Thread.main.stop?; Process.kill(:TERM, $$) }
      Fiber.schedule { sleep 0; Fiber.blocking { entered = true; reader.read(1) } rescue puts $!.class }
      begin; scheduler.run; rescue SignalException; reader.close; end
      scheduler.run
      puts "closed"
    RUBY
  end

  def test_second_signal_ends_the_wait_for_a_mutex_that_a_thread_keeps
    assert_program <<~RUBY, [], status: :TERM
      Thread.current.report_on_exception = false
      mutex = Mutex.new
      Fiber.schedule { mutex.synchronize { ConditionVariable.new.wait(mutex) } }
      Fiber.schedule { sleep 0; Thread.new { mutex.synchronize { loop { Process.kill(:TERM, $$); sleep 0.05 } } } }
      scheduler.run
    RUBY
  end

  def test_forked_child_forgets_open_timeouts
    assert_program <<~RUBY, %w[child 0]
      Fiber.schedule do
        pid = Timeout.timeout(0.05) { fork { Fiber.set_scheduler(:builtin); Fiber.schedule { sleep 0.1; puts "child" }; Fiber.scheduler.run } }
        puts Process.wait2(pid).last.exitstatus
      end
    RUBY
  end

  def test_scheduler_closed_by_a_trap_handler_outlives_the_wait
    assert_program <<~RUBY, %w[1 x]
      scheduler = nil
      Fiber.set_scheduler(nil)
      Fiber.new { Fiber.set_scheduler(:builtin) && nil }.resume
      reader, writer = IO.pipe
      trap(:USR1) do
        Fiber.set_scheduler(nil)
        3.times { GC.start }
        p ObjectSpace.each_object(Fiber::BuiltinScheduler).count.clamp(0, 1)
        writer.write("x")
      end
      entered = false
      Thread.new { Thread.pass until entered && Thread.main.stop?; Process.kill(:USR1, $$) }
      Fiber.new { entered = true; puts outcome { reader.read(1) } }.resume
    RUBY
  end

  def test_exit_does_not_hide_an_uncollected_error
    { "exit" => 1, "exit 0" => 1, "exit true" => 1, "exit 7" => 7, "Fiber.schedule { exit }" => 1,
      "Fiber.schedule { sleep 0; exit 7 }" => 7, "at_exit { exit }" => 1 }.each do |ending, status|
      assert_program("Fiber.schedule { raise 'boom' }; #{ending}", [], /boom/, status:, message: ending)
    end
    assert_program("Fiber.schedule { raise 'boom' }; scheduler.close rescue exit", [], /boom/)
  end

  { error: ["raise 'boom'", /boom/, 1], exit: ["exit 7", [], 7],
    signal: ["Process.kill(:TERM, $$); sleep", [], :TERM] }.each do |name, (ending, stderr, status)|
    define_method(:"test_an_ensure_block_may_wait_for_a_threads_after_#{name}") do
      assert_program(<<~RUBY, %w[quick at_exit thread patient], stderr, status:)
        thread = Thread.new { begin; sleep; ensure puts "thread"; end }
        Thread.pass until thread.stop?
        at_exit { puts "at_exit" }
        Fiber.schedule { begin; sleep; ensure thread.join; sleep 0.01; puts "patient"; end }
        Fiber.schedule { begin; sleep; ensure sleep 0; puts "quick"; end }
        #{ending}
      RUBY
    end
  end

  def test_with_no_other_thread_at_exit_handlers_wait_for_slow_ensure_blocks
    assert_program(<<~RUBY, %w[cleaned at_exit], status: 7)
      at_exit { puts "at_exit" }
      Fiber.schedule { begin; sleep; ensure sleep 1.2; puts "cleaned"; end }
      exit 7
    RUBY
  end
end
