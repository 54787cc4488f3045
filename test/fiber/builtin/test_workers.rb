# frozen_string_literal: true

require_relative "helper"

# Waits that need a worker hold up no other work, however many there are.
class TestBuiltinSchedulerWorkers < BuiltinSchedulerTest
  PRELUDE = <<~RUBY
    require "-test-/builtin_scheduler"
    require "tmpdir"
    require "zlib"
    Process.setrlimit(:NOFILE, [1024, Process.getrlimit(:NOFILE).last].min)
    unrelated = -> { Timeout.timeout(20) { Zlib.inflate(Zlib.deflate("x" * 1_000_000)).size } }
  RUBY

  # The pause varies when the loop goes to sleep, so that some jobs finish just then.
  # No fiber ends meanwhile, since the timer that trims stacks would hide a lost wake-up.
  def test_every_finished_job_wakes_its_fiber_beside_another_thread
    assert_program(<<~RUBY, %w[finished])
      require "-test-/builtin_scheduler"
      Thread.new { sleep }
      (idle, idle_writer), (ready, writer) = Array.new(2) { IO.pipe }
      writer.write("x")
      Fiber.schedule { idle.read }
      Fiber.schedule { Bug::Scheduler.offload(ready.fileno) } # starts the worker, which stays fast
      Bug::Scheduler.slow_calls if Bug::Scheduler.respond_to?(:slow_calls)
      jobs, results = Array.new(2) { Thread::Queue.new }
      Fiber.schedule { results << Bug::Scheduler.offload(ready.fileno) while jobs.pop }
      Fiber.schedule do
        finish = now + 1
        while now < finish
          jobs << true
          sleep 0
          pause = now + rand(0.0..0.00002)
          nil while now < pause
          results.pop
        end
        jobs.close
        idle_writer.close
        puts "finished"
      end
    RUBY
  end

  def test_the_last_of_many_jobs_may_finish_first
    assert_program_like_threads(<<~RUBY, ["1000000", "[true]"])
      #{PRELUDE}
      pipes = Array.new(300) { IO.pipe }
      jobs = pipes.map { |reader, _| start { Bug::Scheduler.offload(reader.fileno) } }
      p unrelated.call
      p pipes.zip(jobs).reverse.map { |(_, writer), job| writer.write("x") && job.value }.uniq
    RUBY
  end

  def test_lingering_closes_hold_up_no_other_work
    linux_only
    assert_program(<<~RUBY, %w[1000000 false])
      #{PRELUDE}
      server = TCPServer.new("127.0.0.1", 0)
      server.setsockopt(:SOCKET, :RCVBUF, 4096)
      Fiber.schedule do
        pairs = Array.new(100) { [TCPSocket.new("127.0.0.1", server.addr[1]), server.accept] }
        closers = pairs.map do |near, _|
          near.setsockopt(:SOCKET, :SNDBUF, 16_384)
          near.setsockopt(Socket::Option.linger(true, 60))
          fill(near)
          start { near.close }
        end
        p outcome(&unrelated), closers.any?(&:done?)
        pairs.each { |_, far| far.close }
      end
    RUBY
  end

  # Each sets `wait` to a call that waits, and `release` to one that ends all such calls.
  WAITS = {
    any_child: [2000, "reader, writer = IO.pipe; spawn('read line; exit', in: reader); wait = proc { Process.wait(-1) }; release = -> { writer.close }"],
    one_child: [2000, "reader, writer = IO.pipe; pid = spawn('read line; exit', in: reader); wait = proc { Process.wait(pid) }; release = -> { writer.close }"],
    file_lock: [500, "(holder = File.open(path, 'w')).flock(File::LOCK_EX); release = -> { holder.close }
                      wait = proc { File.open(path) { it.flock(File::LOCK_SH) } }"],
    fifo: [500, "File.mkfifo(path); wait = proc { File.open(path, 'w').close }; release = -> { $keep = File.open(path, File::RDONLY | File::NONBLOCK) }"]
  }.freeze

  WAITS.each do |name, (count, arrange)|
    define_method("test_many_#{name}_waits_neither_spin_nor_hold_up_other_work") do
      assert_program(<<~RUBY, %w[true 1000000 false])
        #{PRELUDE}
        Fiber.schedule do
          Dir.mktmpdir do |directory|
            path = File.join(directory, "file")
            #{arrange}
            waiters = Array.new(#{count}) { start(&wait) }
            p idle?, unrelated.call, waiters.any?(&:done?)
            release.call
            waiters.each(&:value)
          end
        end
      RUBY
    end
  end

  %i[any_child one_child].each do |name|
    define_method("test_waits_for_#{name}_share_a_worker") do
      linux_only
      assert_program(<<~RUBY, %w[true 1])
        Fiber.schedule do
          #{WAITS[name].last}
          waiters = [start(&wait)]
          before = native_threads
          waiters += Array.new(100) { start(&wait) }
          p native_threads <= before
          release.call
          p waiters.map(&:value).grep(Integer).size
        end
      RUBY
    end
  end

  def test_without_threads_work_runs_in_place_and_waits_raise
    needs_fake_calls
    omit "the leak checker starts a thread of its own" if sanitized?
    with_file do |path|
      File.mkfifo("#{path}.fifo")
      assert_program(<<~RUBY, %w[1000000 0 8000000 ThreadError ThreadError 0 true])
        #{PRELUDE}
        reader, writer = IO.pipe
        spawn("read line; exit 0", in: reader)
        holder, file = Array.new(2) { File.open(#{path.dump}, "w") }
        holder.flock(File::LOCK_EX)
        Bug::Scheduler.fake_thread_limit
        Fiber.schedule do
          p unrelated.call, file.fsync, file.write("x" * 8_000_000)
          [-> { file.flock(File::LOCK_EX) }, -> { File.open(#{"#{path}.fifo".dump}) }].each do |wait|
            p outcome { Timeout.timeout(5) { wait.call } }
          end
          holder.close
          p file.flock(File::LOCK_EX)
          Fiber.schedule { sleep(0.01) && writer.close }
          p Process.wait2(-1).last.success? # it polls
        end
      RUBY
    end
  end
end
