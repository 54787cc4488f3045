# frozen_string_literal: true

require "fileutils"
require "json"
require "rbconfig"
require "tmpdir"

# A test file or a directory of specs, which runs in a process of its own.
class Suite
  Result = Struct.new(:outcome, :detail, :place, :switches, keyword_init: true)

  # The name of a hang or a crash outside any test.
  WHOLE = "(outside its tests)"
  # The inner namespace gives up being root, for whom the tests would expect other users to exist.
  LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec unshare --map-user=1000 --map-group=1000 "$@"', "-"].freeze

  attr_reader :path

  def initialize(path, tree:, logs:, limit:, time_slice: nil)
    @path = path
    @tree = File.expand_path(tree)
    @log = File.expand_path(path.tr("/", "-"), logs)
    @limit = limit
    @time_slice = time_slice
  end

  # Returns each test's result by name. After a hang or a crash, a new process runs the rest.
  # Tests that are expected to be `hanging` get less time.
  def run(side, only: nil, hanging: [])
    results = {}
    File.write(log = "#{@log}.#{side}#{".rerun" if only}.log", "")
    loop do
      entries, ending = attempt({ side:, only:, done: results.keys, time_slice: @time_slice }, log, hanging)
      entries.each { results[_1[:name]] = Result.new(**_1.except(:name, :abandoned)) if _1[:outcome] }
      last = entries.last || {}
      return results if last[:finished] && ending.outcome == "exit"
      next if entries.any? { _1[:abandoned] }

      ending.outcome = "crash" if ending.outcome == "exit"
      results[last[:name] && !last[:outcome] ? last[:name] : "#{path} #{WHOLE}"] = ending
      return results if entries.none? { _1[:name] }
    end
  end

  private

  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  def read(journal) = File.binread(journal).scan(/.*\n/).map { JSON.parse(_1, symbolize_names: true) }

  def command
    files = Dir.glob([path, "#{path}/**/*_spec.rb"], base: @tree).grep(/\.rb\z/)
    files = [path] if File.absolute_path?(path)
    [RbConfig.ruby, "#{__dir__}/run_#{files.first.end_with?("_spec.rb") ? "specs" : "tests"}.rb", *files]
  end

  # The directory's name is short, to leave room in the paths of UNIX sockets.
  def attempt(orders, log, hanging)
    Dir.mktmpdir("p", "/tmp") do |directory|
      File.write(journal = "#{directory}/journal", "")
      File.write("#{directory}/orders", JSON.generate(orders.merge(journal:)))
      pid = spawn(environment(directory, orders[:side]), *LOOPBACK_ONLY, *command,
                  chdir: @tree, pgroup: true, rlimit_core: 0, unsetenv_others: true, in: File::NULL, %i[out err] => [log, "a"])
      ending = supervise(pid, journal, hanging)
      ending.detail += "; see #{log}"
      [read(journal), ending]
    end
  end

  # Of the tree's libraries, only the test extensions are not installed.
  def environment(directory, side)
    FileUtils.mkdir(["#{directory}/lib", "#{directory}/t"])
    File.symlink("#{@tree}/.ext/#{RbConfig::CONFIG["arch"]}/-test-", "#{directory}/lib/-test-")
    File.symlink("#{__dir__}/light.rb", "#{directory}/lib/parity_light.rb")
    ENV.select { |name, _| name.match?(/\A(PATH|HOME|USER|ASAN_OPTIONS|RUBY_\w+)\z/) }.merge(
      "PARITY_ORDERS" => "#{directory}/orders", "RUBYLIB" => "#{directory}/lib", "TMPDIR" => "#{directory}/t",
      "RUBYOPT" => ("-rparity_light" if side == :light),
      "SPEC_TEMP_DIR" => "#{directory}/t/spec", "RUBY" => RbConfig.ruby, "RUBY_EXE" => RbConfig.ruby, "RUBY_FLAGS" => "", "LANG" => "C.UTF-8"
    )
  end

  # The clock is out here, where a process that is stuck holding the GVL cannot stop it.
  def supervise(pid, journal, hanging)
    waiter = Process.detach(pid)
    size = since = limit = nil
    until waiter.join(0.2)
      if size != (size = File.size(journal))
        since = now
        limit = hanging.include?(read(journal).dig(-1, :name)) ? @limit / 30.0 : @limit
      end
      return Result.new(outcome: "hang", detail: "no end in #{limit} s") if now - since > limit
    end
    Result.new(outcome: waiter.value.signaled? ? "crash" : "exit", detail: waiter.value.to_s)
  ensure
    kill_group(pid)
    waiter.join
  end

  def kill_group(pid)
    Process.kill(:KILL, -pid)
  rescue Errno::ESRCH
    nil
  end
end
