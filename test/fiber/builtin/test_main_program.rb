# frozen_string_literal: true

require_relative "helper"
require "monitor"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

# Fibers run whenever the main program has to wait, and only then.
class TestBuiltinSchedulerMainProgram < BuiltinSchedulerTest
  # `arrange` returns a call that waits, and one that ends the wait. The main
  # program makes the first and a fiber the second, with no hook called for the first.
  def assert_main_waits(expected, &arrange)
    check = proc do
      wait, release = arrange.call
      cancelled = outcome { Timeout.timeout(0.02) { wait.call } }
      main = Thread.current
      start do
        loop { break if sleep(0.002) && (Fiber.scheduler || main.stop?) }
        release.call
      end
      [cancelled, wait.call]
    end
    assert_equal [Timeout::Error, expected], in_thread(&check), "in threads"
    assert_equal [Timeout::Error, expected], with_scheduler(&check), "on the direct path"
    scheduler = spying_scheduler
    assert_equal [Timeout::Error, expected], with_scheduler(scheduler, &check), "through a subclass"
    assert_empty scheduler.calls - %i[fiber unblock scheduler_close close]
  end

  # Records the hooks that a blocking fiber calls.
  def spying_scheduler
    Class.new(Fiber::BuiltinScheduler) do
      def calls = @calls ||= []

      HOOKS.each do |hook|
        define_method(hook) do |*arguments, &block|
          calls << hook if Fiber.blocking?
          super(*arguments, &block)
        end
      end
    end.new
  end

  # Whether each fiber has a Thread.current of its own. This method comes with that.
  def identities? = Fiber::BuiltinScheduler.method_defined?(:thread)
  def needs_identities = identities? || omit("needs a Thread for each fiber")

  def test_sleep
    [-> { sleep }, -> { sleep 600 }, -> { Thread.stop }, -> { Thread::Mutex.new.lock.sleep(600) }].each do |wait|
      assert_main_waits(:woke) { Thread.current.then { |main| [-> { wait.call.then { :woke } }, -> { main.wakeup }] } }
    end
  end

  def test_a_sleep_lasts_as_long_as_asked
    [-> { sleep 0.03 }, -> { IO.select(nil, nil, nil, 0.03) }, -> { Thread::Queue.new.pop(timeout: 0.03) }, -> { pipe.first.wait_readable(0.03) },
     -> { Bug::Scheduler.wait_for(0.03) }].each do |wait|
      with_scheduler do
        ticks = 0
        ticker = start { loop { sleep(0) && (ticks += 1) } }
        due = now + 0.03
        wait.call
        assert_equal [true, true], [now >= due, ticks.positive?]
        ticker.kill
      end
    end
  end

  def test_queues
    assert_main_waits(:item) { Thread::Queue.new.then { |queue| [-> { queue.pop }, -> { queue << :item }] } }
    assert_main_waits(nil) { Thread::Queue.new.then { |queue| [-> { queue.pop(timeout: 600) }, -> { queue.close }] } }
    assert_main_waits(1) { (Thread::SizedQueue.new(1) << 0).then { |queue| [-> { (queue << 1).pop }, -> { queue.pop }] } }
  end

  def test_locks_that_a_fiber_or_a_thread_holds
    [Thread::Mutex, Monitor].product([method(:start), Thread.method(:new)]) do |kind, run|
      assert_main_waits(:inside) do
        lock = kind.new
        held, gate = Array.new(2) { Thread::Queue.new }
        run.call { lock.synchronize { held.close && gate.pop } }
        held.pop
        [-> { lock.synchronize { :inside } }, -> { gate.close }]
      end
    end
  end

  def test_condition_variable
    assert_main_waits(true) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      [-> { mutex.synchronize { condition.wait(mutex) && mutex.owned? } }, -> { mutex.synchronize { condition.signal } }]
    end
  end

  def test_thread_join
    [:value.to_proc, ->(thread) { thread.join(600).value }].each do |join|
      assert_main_waits(:done) do
        gate = Thread::Queue.new
        thread = Thread.new { gate.pop }
        [-> { join.call(thread) }, -> { gate << :done }]
      end
    end
  end

  READS = {
    read: ->(io) { io.read(2) }, gets: :gets.to_proc, readpartial: ->(io) { io.readpartial(9) }, sysread: ->(io) { io.sysread(9) },
    eof: ->(io) { io.eof? || io.read(2) }, recv: ->(io) { io.recv(9) }, recvmsg: ->(io) { io.recvmsg.first },
    wait_readable: ->(io) { io.wait_readable.read(2) }, select: ->(io) { IO.select([io])[0][0].read(2) },
    wait_for_single_fd: ->(io) { Bug::Scheduler.wait_for_single_fd(io.fileno, IO::READABLE, 600) && io.read(2) },
    fd_select: ->(io) { Bug::Scheduler.fd_select(io.fileno, 600) && io.read(2) },
    copy_stream: ->(io) { IO.pipe { |reader, writer| reader.read(IO.copy_stream(io, writer, 2)) } }
  }.freeze

  WRITES = {
    write: ->(io) { io.write("ab") }, writev: ->(io) { io.write("a", "b") }, send: ->(io) { io.send("ab", 0) },
    wait_writable: ->(io) { io.wait_writable.write("ab") }, select: ->(io) { IO.select(nil, [io])[1][0].write("ab") }
  }.freeze

  [true, false].each do |nonblock|
    suffix = "_in_blocking_mode" unless nonblock

    READS.each do |name, read|
      define_method("test_#{name}_reads#{suffix}") do
        assert_main_waits("x\n") do
          near, far = socket_pair.each { |io| io.nonblock = nonblock }
          [-> { read.call(near) }, -> { far.write("x\n") }]
        end
      end
    end

    WRITES.each do |name, write|
      define_method("test_#{name}_writes#{suffix}") do
        assert_main_waits(2) do
          near, far = socket_pair
          filled = fill(near)
          near.nonblock = nonblock
          [-> { write.call(near) }, -> { far.read(filled) }]
        end
      end
    end

    define_method("test_accept#{suffix}") do
      assert_main_waits("x") do
        server = tcp_server.tap { |io| io.nonblock = nonblock }
        [-> { closing(server.accept).read(1) }, -> { closing(TCPSocket.new("127.0.0.1", server.addr[1])).write("x") }]
      end
    end
  end

  def test_a_prompt
    require "pty"
    assert_main_waits("line\n") { blocking(closing(PTY.open)).then { |master, slave| [-> { slave.gets }, -> { master.puts("line") }] } }
  end

  def test_a_fiber_closes_what_the_main_program_reads
    assert_main_waits(IOError) do
      reader, = pipe
      [-> { io_error_of { reader.read } }, -> { reader.close }]
    end
  end

  def io_error_of
    yield
  rescue IOError => error
    error.class
  end

  def test_children
    [:itself.to_proc, ->(_) { -1 }].each do |which|
      assert_main_waits([3, 3]) do
        reader, writer = pipe
        pid = spawn("read line; exit 3", in: reader)
        [-> { [Process.wait2(which.call(pid)).last, Process.last_status].map(&:exitstatus) }, -> { writer.puts }]
      end
    end
  end

  def test_commands
    with_scheduler do
      reader, writer = blocking(pipe)
      [-> { system("read line; exit", in: reader) }, -> { IO.popen("read line; echo $line", in: reader, &:read) == "x\n" }].each do |command|
        start { sleep(0) && writer.puts("x") }
        assert_equal true, command.call
      end
    end
  end

  def test_file_locks_and_fifos
    with_file do |path|
      assert_main_waits(0) do
        holder, file = Array.new(2) { closing(File.open(path)) }
        holder.flock(File::LOCK_EX)
        [-> { file.flock(File::LOCK_EX).tap { file.close } }, -> { holder.close }]
      end
      File.mkfifo("#{path}.fifo")
      assert_main_waits("text") { [-> { File.read("#{path}.fifo") }, -> { File.write("#{path}.fifo", "text") }] }
    end
  end

  # Whether a fiber that is ready gets to run during the block.
  def lets_fibers_run?
    ran = false
    strand = start { ran = sleep(0) && true }
    yield
    ran.tap { strand.value }
  end

  def test_lookups
    with_scheduler do
      [-> { Addrinfo.ip("localhost") }, -> { Socket.getnameinfo(Socket.sockaddr_in(80, "127.0.0.1")) }].each do |lookup|
        assert(5000.times.any? { lets_fibers_run?(&lookup) })
      end
    end
  end

  def test_giving_way
    with_scheduler { assert_equal([true, true], [-> { Thread.pass }, -> { sleep 0 }].map { |call| lets_fibers_run?(&call) }) }
  end

  def test_a_call_that_need_not_wait_switches_nothing
    with_file("text") do |path|
      with_scheduler do
        (near, far), (idle,) = Array.new(2) { socket_pair }
        queue = Thread::Queue.new
        ended = Thread.new { nil }.join
        waiting = Thread.new { queue.pop }
        held = Thread::Mutex.new.lock
        pid = spawn("read line; exit", in: blocking(pipe).first)
        calls = {
          queue: -> { (Thread::Queue.new << 1).pop }, mutex: -> { Thread::Mutex.new.synchronize { nil } }, join: -> { ended.join },
          socket: -> { near.write("x") && far.wait_readable && IO.select([far]) && far.read(1) }, file: -> { File.read(path) },
          numeric: -> { Addrinfo.ip("127.0.0.1") }, pop: -> { queue.pop(timeout: 0) }, try_lock: -> { held.try_lock }, poll_thread: -> { waiting.join(0) },
          select: -> { IO.select([idle], nil, nil, 0) }, wait_readable: -> { idle.wait_readable(0) },
          read_nonblock: -> { idle.read_nonblock(1, exception: false) }, wnohang: -> { Process.wait(pid, Process::WNOHANG) }
        }
        # Longer than any fiber may keep the thread.
        assert_empty(calls.select { |_, call| lets_fibers_run? { (now + 0.025).then { |finish| call.call while now < finish } } }.keys)
      ensure
        queue.close && waiting.join
        Process.kill(:KILL, pid) && Process.wait(pid)
      end
    end
  end

  def test_it_is_still_a_blocking_fiber
    with_scheduler do
      seen = -> { [Fiber.current.blocking?, Fiber.blocking?, Fiber.current_scheduler] }
      assert_equal [true, [true, 1, nil]], [lets_fibers_run? { sleep 0.001 }, seen.call]
    end
  end

  def test_blocking_sections_hold_the_thread
    sections = [->(&wait) { Fiber.blocking(&wait) }, ->(&wait) { Fiber.new(blocking: true, &wait).resume },
                ->(&wait) { Fiber.blocking { Fiber.blocking { nil } || wait.call } }]
    waits = [proc { sleep 0.002 }, proc { Thread.pass }, proc { Thread::Queue.new.pop(timeout: 0.002) }, proc { pipe.first.wait_readable(0.002) },
             proc { Thread.new { sleep 0.002 }.join }, proc { system("exit") }]
    with_scheduler do
      assert_equal [false], sections.product(waits).map { |section, wait| lets_fibers_run? { section.call(&wait) } }.uniq
      assert(lets_fibers_run? { outcome { Fiber.blocking { raise } } && sleep(0.001) })
    end
  end

  def test_a_continuation_leaves_and_reenters_a_blocking_section
    needs_callcc
    assert_program(<<~RUBY, ["[false, true, false, true]"])
      $VERBOSE = nil
      require "continuation"
      others_run = -> { ran = false; Fiber.schedule { sleep 0; ran = true }; sleep 0.001; ran }
      seen = []
      inside = callcc do |outside|
        Fiber.blocking do
          seen << others_run.call
          callcc { |here| outside.call(here) }
          seen << others_run.call
        end
        nil
      end
      seen << others_run.call
      inside&.call
      p seen
    RUBY
  end

  def test_a_child_forked_in_a_blocking_section_starts_afresh
    assert_program(<<~RUBY, %w[ran])
      child = Fiber.blocking do
        fork do
          Fiber.set_scheduler(:builtin)
          queue = Thread::Queue.new
          Fiber.schedule { sleep(0) && (queue << "ran") }
          puts queue.pop(timeout: 10)
        end
      end
      Process.wait(child)
    RUBY
  end

  def test_a_trap_handler_holds_the_thread
    assert_program(<<~RUBY, %w[handler fiber main])
      entered, done = Array.new(2) { Thread::Queue.new }
      trap(:USR1) { entered.close; sleep 0.01; Thread.pass; puts "handler" }
      Fiber.schedule { entered.pop; puts "fiber"; done.close }
      Fiber.schedule { sleep 0; Process.kill(:USR1, $$) }
      done.pop
      puts "main"
    RUBY
  end

  def test_an_error_state_and_masks_survive_the_wait
    with_scheduler do
      start { sleep(0) && outcome { raise IOError } }
      raise ArgumentError
    rescue ArgumentError
      main = Thread.current
      gate = Thread::Queue.new
      start { sleep(0) && (main.raise(IndexError) || sleep(0.001)) && (gate << :item) }
      seen = nil
      assert_raise(IndexError) { Thread.handle_interrupt(IndexError => :never) { seen = [gate.pop, $!.class] } } # rubocop:disable Style/SpecialGlobalVars
      assert_equal [:item, ArgumentError], seen
    end
  end

  WAITS = { queue: "queue.pop", read: "reader.read(1)", select: "IO.select([reader])", join: "Thread.new { queue.pop }.join",
            sleep: "(due = now + 0.05; sleep 0.05; raise 'early' if now < due)" }.freeze

  WAITS.each do |name, wait|
    setup = "queue = Thread::Queue.new; reader, writer = IO.pipe; release = -> { queue << 1; writer.syswrite('xx') }" # a byte for each process

    define_method("test_a_signal_ends_a_#{name}_wait") do
      assert_program(<<~RUBY, %w[main cleaned], status: :TERM)
        #{setup}
        Fiber.schedule { begin; sleep 0; Process.kill(:TERM, $$); sleep; ensure puts "cleaned"; end }
        begin; #{wait} while true; ensure puts "main"; end
      RUBY
    end

    define_method("test_a_#{name}_wait_goes_on_when_a_trap_handler_closes_the_scheduler") do
      assert_program(<<~RUBY, %w[true nil true])
        #{setup}
        released = false
        trap(:USR1) { Fiber.set_scheduler(nil); GC.start; Thread.new { sleep 0.01; released = true; release.call } }
        Fiber.schedule { sleep 0; Process.kill(:USR1, $$) }
        #{wait}
        #{"sleep 0.01 until released" if name == :sleep}
        p released, Fiber.scheduler, scheduler.closed?
      RUBY
    end

    next if %i[join queue].include?(name) # a child has no such thread, and its queues forget their waiters

    define_method("test_a_#{name}_wait_goes_on_when_a_trap_handler_forks") do
      assert_program(<<~RUBY, ["[:child, false]", "[:parent, true]"])
        #{setup}
        pid = :none
        trap(:USR1) { Thread.new { sleep 0.01; release.call } unless (pid = fork) }
        strand = start { sleep 0; Process.kill(:USR1, $$); sleep 0.001 while pid == :none; Process.wait(pid); release.call }
        #{wait}
        #{"sleep 0.01 while pid == :none" if name == :sleep}
        raise strand.value if pid && strand.value.is_a?(Class)
        p [pid ? :parent : :child, !Fiber.scheduler.nil?]
      RUBY
    end
  end

  def test_a_real_deadlock_is_reported
    ["Thread::Queue.new.pop", "Thread.new { Thread::Queue.new.pop }.join", "mutex.lock", *("thread.join" if identities?)].each do |wait|
      assert_program(<<~RUBY, %w[ran cleaned], wait == "mutex.lock" ? /deadlock; lock already owned/ : /Deadlock/, status: 1, message: wait)
        mutex = Thread::Mutex.new
        thread = nil
        Fiber.schedule { mutex.synchronize { begin; thread = Thread.current; sleep 0.01; puts "ran"; Thread::Queue.new.pop; ensure puts "cleaned"; end } }
        #{wait}
      RUBY
    end
  end

  def test_a_deadlock_is_reported_once_the_last_fiber_has_ended
    assert_program("Fiber.schedule { sleep 0.01; puts 'ran' }; Thread::Queue.new.pop", %w[ran], /Deadlock/, status: 1)
  end

  def test_waiting_beside_an_idle_thread_is_no_deadlock_and_does_not_spin
    assert_program(<<~RUBY, %w[true])
      Thread.new { Thread::Queue.new.pop }
      queue = Thread::Queue.new
      Fiber.schedule { queue << idle? }
      p queue.pop
    RUBY
  end

  def test_at_exit_handlers_schedule_fibers
    assert_program(<<~RUBY, ["program's fiber", "[true, false]", "item", "first handler", "its fiber"])
      gate = Thread::Queue.new
      at_exit { puts "first handler"; gate.close }
      at_exit do
        p [Fiber.scheduler.equal?(scheduler), scheduler.closed?]
        queue = Thread::Queue.new
        Fiber.schedule { sleep 0.001; queue << "item"; gate.pop; sleep 0.001; puts "its fiber" }
        puts queue.pop
      end
      Fiber.schedule { sleep 0.001; puts "program's fiber" }
    RUBY
  end

  def test_at_exit_handlers_schedule_fibers_after_an_error_or_exit
    { "raise 'boom'" => [/boom/, 1], "exit 7" => [[], 7] }.each do |ending, (stderr, status)|
      assert_program(<<~RUBY, %w[cancelled ran], stderr, status:)
        at_exit { puts start { sleep 0.001; "ran" }.value }
        Fiber.schedule { begin; sleep; ensure puts "cancelled"; end }
        #{ending}
      RUBY
    end
  end

  def test_the_status_after_at_exit_handlers
    assert_program("at_exit { Fiber.schedule { sleep 0.001; raise 'boom' } }", [], /boom/, status: 1)
    assert_program("at_exit { Fiber.schedule { begin; sleep; ensure puts 'cleaned'; end }; exit 7 }", %w[cleaned], status: 7)
  end

  def test_a_scheduler_that_the_program_closed_stays_closed
    assert_program("at_exit { p Fiber.scheduler, scheduler.closed? }; scheduler.close", %w[nil true])
  end

  def test_abort_on_exception_is_for_one_task
    needs_identities
    assert_program(<<~RUBY, %w[false fatal])
      Thread.report_on_exception = false
      begin
        fatal = Fiber.schedule { Thread.current.abort_on_exception = true; sleep 0.01; raise "fatal" }
        harmless = Fiber.schedule { p Thread.current.abort_on_exception; raise "harmless" }
        sleep 10
      rescue => error
        puts error.message
      end
      [fatal, harmless].each { |fiber| outcome { fiber.join } }
    RUBY
  end

  def test_the_real_thread_means_the_main_program
    needs_identities
    assert_program(<<~RUBY, ['[:main, "sleep", "Object#wait_here", false]', ":given"])
      def wait_here(gate) = gate.pop
      gate = Thread::Queue.new
      Thread.current[:key] = :main
      Fiber.schedule do
        Thread.current[:key] = :fiber
        sleep 0
        p [Thread.main[:key], Thread.main.status, Thread.main.backtrace_locations[1].label, Thread.main.equal?(Thread.current)]
        Thread.main[:other] = :given
        gate.close
      end
      wait_here(gate)
      p Thread.current[:other]
    RUBY
  end

  def test_a_main_program_that_interrupts_a_blocking_section_lets_no_other_fiber_in
    log = with_scheduler do
      main = Thread.current
      events = []
      other = Fiber.schedule { outcome { sleep } && (events << :raised) }
      Fiber.schedule do
        sleep 0
        Fiber.blocking do
          Thread.new { main.raise(IOError) }
          sleep 0.001 until events.include?(:main)
          events << :left
        end
      end
      outcome { sleep }
      Fiber.schedule { events << :scheduled }
      other.raise(IOError)
      events << :main
    end
    assert_equal %i[main left scheduled raised], log
  end

  def test_waking_the_main_program_spares_a_sleep_that_never_asked_for_its_thread
    [:wakeup.to_proc, Bug::Scheduler.method(:wake_thread)].product([[], [1000]]) do |wake, limit|
      assert_main_like_threads(false) do |main|
        reader, writer = pipe
        bystander = start { writer.write("x") && reader.readpartial(1) && (reader.close || Bug::Scheduler.wait_for(1000)) }
        wake_when_asleep(main, wake) { sleep(*limit) }
        bystander.done?.tap { bystander.kill }
      end
    end
  end

  def test_the_main_program_is_woken_beside_a_sleep_that_has_asked_for_its_thread
    [-> { sleep }, -> { thread_in_c && sleep(1000) }, -> { Bug::Scheduler.wait_for(1000) }].each do |wait|
      assert_main_like_threads(:woken) do |main|
        other = start { thread_in_c && loop { Bug::Scheduler.wait_for(1000) } }
        wake_when_asleep(main, Bug::Scheduler.method(:wake_thread), &wait)
        other.kill && :woken
      end
    end
  end

  def test_thread_wakeup_touches_no_other_fiber
    assert_main_like_threads(false) do |main|
      bystander = start { thread_in_c && Bug::Scheduler.wait_for(1000) }
      wake_when_asleep(main, :wakeup.to_proc) { sleep }
      bystander.done?.tap { bystander.kill }
    end
  end

  def test_waking_a_fiber_from_c_spares_the_main_programs_timed_sleep
    needs_identities
    assert_main_like_threads([true, nil]) do
      thread = nil
      sleeper = start { (thread = thread_in_c) && Bug::Scheduler.wait_for(1000) }
      start { sleep(0.01) && Bug::Scheduler.wake_thread(thread) }
      due = now + 0.1
      [sleep(0.1) && now >= due, sleeper.value]
    end
  end

  def test_waking_a_fiber_from_c_spares_the_main_programs_wait_for_a_condition
    assert_main_like_threads(:signalled) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      thread = state = nil
      start do
        (thread = thread_in_c) && Bug::Scheduler.wait_for(1000)
        sleep 0.01
        mutex.synchronize { (state = :signalled) && condition.signal }
      end
      mutex.synchronize { start { sleep(0.01) && Bug::Scheduler.wake_thread(thread) } && condition.wait(mutex) && state }
    end
  end

  private

  def thread_in_c = Bug::Scheduler.current_thread

  def assert_main_like_threads(expected)
    assert_equal [expected], [in_thread { yield Thread.current }], "in threads"
    assert_equal [expected], [with_scheduler { yield Thread.current }], "in fibers"
  end

  # Also lets any other that was woken run.
  def wake_when_asleep(main, wake)
    waker = Thread.new do
      Thread.pass until main.stop?
      wake.call(main)
    end
    yield
    waker.join
    sleep 0.01
  end
end
