# frozen_string_literal: true

require_relative "light_helper"

# Light threads and the life of the program: errors, exit, signals, deadlock, fork and Ractors.
class TestBuiltinSchedulerLightProcess < LightThreadTest
  def test_nothing_is_started_before_the_first
    linux_only
    assert_process(<<~RUBY, %w[true 1])
      before = [native_threads, open_descriptors]
      Class.new(Thread::Light) && Thread::Light.list
      p before == [native_threads, open_descriptors]
      p Array.new(50) { Thread::Light.new { Thread.current.native_thread_id } }.map(&:value).uniq.size
    RUBY
  end

  def test_an_error_is_reported_once
    report = /\A#<Thread(::Light)?:0x\h+ -:1 run> terminated with exception \(report_on_exception is true\):\n-:1:in [^\n]*: boom \(RuntimeError\)\n\z/
    assert_program_like_a_thread("thread = T.new { raise 'boom' }; Thread.pass while thread.alive?; puts :done", %w[done], report)
  end

  def test_abort_on_exception
    ["Thread.abort_on_exception", "Thread.current.abort_on_exception"].each do |setting|
      assert_program_like_a_thread(<<~RUBY, %w[boom])
        Thread.report_on_exception = false
        begin
          T.new { #{setting} = true; raise "boom" }
          sleep
        rescue => error
          puts error.message
        end
      RUBY
    end
  end

  def test_exit_ends_the_program
    assert_program_like_a_thread("T.new { exit 3 }; sleep", [], status: 3)
  end

  def test_exit_in_a_fiber_that_it_has_scheduled
    assert_process("Thread::Light.new { Fiber.schedule { exit 3 } }; sleep", [], status: 3)
  end

  def test_it_is_killed_after_the_handlers
    assert_program_like_a_thread(<<~RUBY, %w[main served handler ensured ThreadError])
      requests = Queue.new
      thread = T.new do
        loop { requests.pop << :served }
      ensure
        sleep 0.01
        puts :ensured, outcome { T.new { nil } }
      end
      at_exit { puts Queue.new.tap { requests << _1 }.pop, T.new { :handler }.value }
      puts :main
    RUBY
  end

  def test_one_that_computes_does_not_keep_the_program
    assert_program_like_a_thread("gate = Queue.new; T.new { begin; gate.close; loop {}; ensure puts :ensured; end }; gate.pop", %w[ensured])
  end

  def test_one_that_was_killed_is_killed_again_at_the_end
    assert_program_like_a_thread(<<~RUBY, [])
      gate = Queue.new
      thread = T.new { begin; sleep; ensure; gate.close; sleep; end }
      Thread.pass until thread.stop?
      thread.kill
      gate.pop
    RUBY
  end

  def test_in_a_trap_handler
    assert_program_like_a_thread(<<~RUBY, %w[locked])
      answers = Queue.new
      trap(:USR1) { answers << T.new { Mutex.new.synchronize { :locked } }.value }
      Process.kill(:USR1, $$)
      puts answers.pop
    RUBY
  end

  def test_a_signal_goes_to_the_main_thread
    assert_program_like_a_thread("begin; T.new { Process.kill(:TERM, $$); loop {} }.join; rescue SignalException; puts :main; end", %w[main])
  end

  def test_begin_and_end_events
    assert_program_like_a_thread(<<~RUBY, ["[[:thread_begin, true], :body, [:thread_end, true]]"])
      log = []
      TracePoint.new(:thread_begin, :thread_end) { |point| log << [point.event, point.self == Thread.current && Thread.current.instance_of?(T)] }.enable
      T.new { log << :body }.join
      p log
    RUBY
  end

  def test_deadlock
    ["T.new { Queue.new.pop }.join", "T.new { nil }.join; Queue.new.pop", "T.new { Thread.stop }.join"].each do |code|
      assert_program_like_a_thread("begin; #{code}; rescue Exception; puts $!.message[/.*/]; end", ["No live threads left. Deadlock?"])
    end
  end

  def test_no_deadlock_while_it_sleeps_or_reads
    ["sleep 0.3", "IO.popen('sleep 0.3', &:read)"].each do |code|
      assert_program_like_a_thread("gate = Queue.new; T.new { #{code}; gate << 1 }; p gate.pop", %w[1])
    end
  end

  def test_stopping_the_only_thread
    assert_program_like_a_thread("T.new { nil }.join; Thread.pass until Thread.list.one?; p outcome { Thread.stop }", %w[ThreadError])
  end

  def test_fork_ends_them_and_the_child_starts_its_own
    assert_program_like_a_thread(<<~RUBY, ["[false, nil, 1, false, 2]", "[true, 3]"])
      mutex, gate = Mutex.new, Queue.new
      thread = T.new { mutex.synchronize { gate.pop } }
      joiner = T.new { thread.value }
      Thread.pass until thread.stop? && joiner.stop?
      Process.wait(fork { p [thread.alive?, joiner.value, Thread.list.size, mutex.locked?, T.new { 2 }.value] })
      gate << 3
      p [$?.success?, joiner.value]
    RUBY
  end

  def test_fork_in_one
    assert_program_like_a_thread(<<~RUBY, ["[true, true, false, 2]", "handler", "0"] * 2)
      other = T.new { sleep }
      child = lambda do |thread|
        at_exit { puts :handler }
        p [Thread.main == thread, Thread.list == [thread], other.alive?, T.new { 2 }.value]
      end
      p T.new { thread = Thread.current; Process.wait2(fork { child.(thread) }).last.exitstatus }.value
      p T.new { thread = Thread.current; (pid = fork) ? Process.wait2(pid).last.exitstatus : child.(thread) }.value
    RUBY
  end

  def test_each_ractor_has_its_own
    assert_process(<<~RUBY, ["[1, 2, 3]", "4", "3"])
      ractors = [1, 2, 3].map do |number|
        Ractor.new(number) do |number|
          Thread::Light.new { sleep }
          Ractor.yield [Thread::Light.new { sleep(0.001) && number }.value, Thread::Light.scheduler.object_id, Thread.list.size]
        end
      end
      numbers, schedulers, sizes = ractors.map(&:take).transpose
      p numbers, (schedulers | [Thread::Light.scheduler.object_id]).size, sizes.count(2)
    RUBY
  end

  def test_with_no_descriptor_to_spare
    assert_process(<<~RUBY, %w[ThreadError 1 1])
      Process.setrlimit(:NOFILE, 64, Process.getrlimit(:NOFILE).last)
      files = []
      outcome { loop { files << File.open(File::NULL) } }
      p outcome { Thread::Light.new { 1 } }, Thread.list.size
      files.each(&:close)
      p Thread::Light.new { 1 }.value
    RUBY
  end
end
