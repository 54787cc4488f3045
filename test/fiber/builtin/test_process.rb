# frozen_string_literal: true

require_relative "helper"
require "open3"

class TestBuiltinSchedulerProcess < BuiltinSchedulerTest
  def gated_child(**)
    reader, writer = pipe
    [spawn("read line; exit 3", in: reader, **), writer]
  end

  { one_child: ->(pid) { [pid] }, any_child: ->(_) { [-1] }, own_group: ->(_) { [0] },
    untraced: ->(pid) { [pid, Process::WUNTRACED] } }.each do |name, arguments|
    define_method("test_wait_for_#{name}") do
      assert_waits(3) do
        pid, gate = gated_child
        [-> { Process.wait2(*arguments.call(pid)).last.exitstatus }, -> { gate.puts }]
      end
    end
  end

  def test_wait_for_a_group_waitall_and_detach
    [->(pid) { Process.wait2(-pid).last }, ->(_) { Process.waitall.dig(0, 1) }].each do |wait|
      assert_waits(3) do
        pid, gate = gated_child(pgroup: true)
        [-> { wait.call(pid).exitstatus }, -> { gate.puts }]
      end
    end
    assert_waits(3) do
      pid, gate = gated_child
      thread = Process.detach(pid)
      [-> { thread.value.exitstatus }, -> { gate.puts }]
    end
  end

  def test_a_stopped_child
    assert_like_threads([true, 3]) do
      pid, gate = gated_child
      waiter = start { Process.wait2(pid, Process::WUNTRACED).last.stopped? }
      Process.kill(:STOP, pid)
      [waiter.value, Process.kill(:CONT, pid) && (gate.puts || Process.wait2(pid).last.exitstatus)]
    end
  end

  def test_no_such_child
    assert_like_threads([Errno::ECHILD] * 2) { [-1, Process.pid].map { |pid| outcome { Process.wait(pid) } } }
  end

  def test_two_waiters_one_status
    assert_like_threads({ 3 => 1, Errno::ECHILD => 1 }) do
      pid, gate = gated_child
      waiters = Array.new(2) { start { Process.wait2(pid).last.exitstatus } }
      gate.puts
      waiters.map(&:value).tally
    end
  end

  def test_more_waits_than_workers
    assert_in_fibers([3] * 50) do
      children = Array.new(50) { gated_child }
      waiters = children.map { |pid, _| start { Process.wait2(pid, Process::WUNTRACED).last.exitstatus } }
      children.zip(waiters).reverse.map { |(_, gate), waiter| gate.puts || waiter.value }
    end
  end

  def test_commands_talk_to_each_other
    assert_like_threads([true, "a\n", "b", ["c", "", true]]) do
      reader, writer = pipe
      reading = start { system("read line; exit", in: reader) }
      writer.puts
      [reading.value, `echo a`, IO.popen("cat", "r+") { |cat| cat.write("b") && (cat.close_write || cat.read) },
       Open3.capture3("cat", stdin_data: "c").then { |out, err, status| [out, err, status.success?] }]
    end
  end

  def test_a_child_runs_none_of_the_parents_fibers
    assert_program(<<~RUBY, ["[nil, false, false]", "own fiber", "true", "parent x"])
      reader, writer = IO.pipe
      mutex = Thread::Mutex.new
      parked = Fiber.schedule { mutex.synchronize { begin; byte = reader.read(1); ensure puts "parent \#{byte}"; end } }
      Fiber.schedule { mutex.synchronize {} }
      Fiber.schedule do
        pid = fork do
          p [Fiber.scheduler, parked.alive?, mutex.locked?]
          reader.close
          GC.start
          Fiber.set_scheduler(:builtin)
          Fiber.schedule { sleep 0.01; mutex.synchronize { Addrinfo.ip("localhost"); puts "own fiber" } }
        end
        p Process.wait2(pid).last.success?
        writer.write("x")
      end
    RUBY
  end

  def test_fork_without_a_block
    assert_program(<<~RUBY, %w[child 0 child 5])
      Fiber.schedule do
        [0, 5].each do |status|
          next p(Process.wait2(-1).last.exitstatus) if fork

          Fiber.set_scheduler(:builtin)
          Fiber.schedule { sleep 0.01; puts "child"; exit status if status > 0 }
          break
        end
      end
    RUBY
  end

  def test_fork_while_another_thread_has_fibers_and_workers
    assert_program(<<~RUBY, %w[resolved true])
      gate = Thread::Queue.new
      thread = Thread.new { Fiber.set_scheduler(:builtin); Fiber.schedule { Addrinfo.ip("localhost"); gate.pop } }
      sleep 0.01 until gate.num_waiting == 1
      pid = fork do
        gate << 1
        Thread.new { Fiber.set_scheduler(:builtin); Fiber.schedule { puts "resolved" if Addrinfo.ip("localhost") } }.join
        GC.start
      end
      p Process.wait2(pid).last.success?
      gate.close
      thread.join
    RUBY
  end

  def test_fork_in_a_trap_handler
    assert_program(<<~RUBY, %w[child parent])
      pid = :none
      trap(:USR1) { pid = fork }
      Fiber.schedule { sleep 0.01; Process.kill(:USR1, $$); sleep 0.01 while pid == :none; Process.wait(pid) }
      scheduler.run
      puts pid ? "parent" : "child"
    RUBY
  end

  def test_waits_for_children_use_no_descriptors
    assert_program_like_threads(<<~RUBY, ["[]", "[]", "[3]"])
      reader, writer = IO.pipe
      pids = Array.new(20) { spawn("read line; exit 3", in: reader) }
      sleep 0.001
      before = open_descriptors
      waiters = pids.map { |pid| start { Process.wait2(pid).last.exitstatus } }
      p open_descriptors - before
      Process.wait(fork { p open_descriptors - before; exit! })
      writer.close
      p waiters.map(&:value).uniq
    RUBY
  end

  def test_a_cancelled_waiter_leaves_the_child_to_the_others
    [:itself.to_proc, ->(_) { -1 }].each do |which|
      assert_like_threads([RuntimeError, nil, 3]) do
        pid, gate = gated_child
        waiters = Array.new(3) { start { Process.wait2(which.call(pid)).last.exitstatus } }
        waiters[0].cancel
        waiters[1].kill
        waiters.first(2).each(&:value)
        gate.puts
        waiters.map(&:value)
      end
    end
  end

  def test_the_fiber_that_forks_is_blocking_in_the_child
    assert_program(<<~RUBY, ["[true, true, nil, nil]"] * 3)
      report = -> { sleep 0.001; p [Fiber.current.blocking?, !!Fiber.blocking?, Fiber.scheduler, Fiber.current_scheduler]; exit! }
      Fiber.schedule do
        Process.wait(fork { report.call })
        Process.wait(fork || report.call)
        Fiber.new { Process.wait(fork { report.call }) }.resume
      end
    RUBY
  end

  { a_fiber: "Fiber.schedule(&daemon)", the_main_program: "daemon.call" }.each do |name, call|
    define_method("test_daemon_from_#{name}_keeps_the_scheduler") do
      assert_program(<<~RUBY, ["[true, false, false, true]", "x", "resolved", "last"])
        reader, writer = IO.pipe
        parked = Fiber.schedule { begin; reader.read(1); ensure puts "the parent's fiber"; end }
        daemon = proc do
          Process.daemon(true, true)
          Thread.new { sleep 60; exit! } # nobody else can end it
          p [Fiber.scheduler.equal?(scheduler), scheduler.closed?, parked.alive?, Fiber.current.blocking?]
          Fiber.schedule { puts reader.read(1); puts "resolved" if Addrinfo.ip("localhost") }
          Fiber.schedule { sleep 0.001; writer.write("x") }
          scheduler.run
          Fiber.schedule { sleep 0.001; puts "last" }
        end
        #{call}
      RUBY
    end
  end
end
