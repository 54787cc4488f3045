# frozen_string_literal: true

require "etc"
require "fileutils"
require "securerandom"
require "socket"
require "tmpdir"

# A server on loopback, in a temporary folder, that starts on first use and ends with this process.
class Server
  HOST = "127.0.0.1"

  def self.instance
    @instance ||= new.tap do |server|
      at_exit { server.remove }
      server.prepare
    end
    @instance.start
  end

  def initialize
    @directory = Dir.mktmpdir("test-libraries")
    @port = TCPServer.open(HOST, 0) { |socket| socket.local_address.ip_port }
    @password = SecureRandom.hex
    @user = user
    File.chown(@user[:uid], @user[:gid], @directory)
  end

  def start
    @pid ||= launch(*command)
    until ready?
      if Process.wait(@pid, Process::WNOHANG)
        @pid = nil
        raise "#{self.class} did not start:\n#{File.read(log)}"
      end
      sleep 0.02
    end
    self
  end

  def kill
    return unless @pid

    Process.kill(kill_signal, @pid)
    Process.wait(@pid)
    @pid = nil
  end

  def remove
    kill
    FileUtils.remove_entry(@directory)
  end

  private

  # PostgreSQL refuses to run as root.
  def user = Process.euid.zero? ? Etc.getpwnam("nobody").to_h.slice(:uid, :gid) : {}
  def environment = { "LC_ALL" => "C" }
  def log = File.join(@directory, "log")

  def launch(*command) = spawn(environment, *command, chdir: @directory, in: File::NULL, %i[out err] => [log, "a"], **@user)

  def write(name, text)
    File.write(File.join(@directory, name), text)
    File.chown(@user[:uid], @user[:gid], File.join(@directory, name))
  end
end

class PostgresServer < Server
  def options = { host: HOST, port: @port, user: "test", password: @password, dbname: "postgres" }
  def url = "postgresql://test:#{@password}@#{HOST}:#{@port}/postgres"

  def prepare
    write("password", @password)
    _, status = Process.wait2(launch(program("initdb"), *%w[--pgdata=data --username=test --pwfile=password --auth=scram-sha-256 --no-sync]))
    raise "initdb failed:\n#{File.read(log)}" unless status.success?
  end

  private

  def command = [program("postgres"), "-D", "data", "-h", HOST, "-p", @port.to_s, "-c", "unix_socket_directories=", "-c", "fsync=off"]

  # As abrupt as KILL, with crash recovery at the next start, but it leaves no backend behind.
  def kill_signal = :QUIT

  def ready?
    PG.connect(options).close
    true
  rescue PG::ConnectionBad
    false
  end

  # Debian keeps these off the PATH.
  def program(name) = Dir["/usr/lib/postgresql/*/bin/#{name}"].max_by { |path| path[/\d+/].to_i } || name
end

class RedisServer < Server
  def options = { host: HOST, port: @port, password: @password }
  def url = "redis://:#{@password}@#{HOST}:#{@port}"

  def prepare = write("redis.conf", %(bind #{HOST}\nport #{@port}\nrequirepass #{@password}\nsave ""\n))

  private

  def command = %w[redis-server ./redis.conf]

  def kill_signal = :KILL

  def ready?
    client = RedisClient.new(**options)
    client.call("PING") == "PONG"
  rescue RedisClient::ConnectionError
    false
  ensure
    client&.close
  end
end

class MariaDBServer < Server
  def options = { host: HOST, port: @port, username: "test", password: @password }

  def prepare
    write("init.sql", "CREATE OR REPLACE USER test@'#{HOST}' IDENTIFIED BY '#{@password}';\n")
    _, status = Process.wait2(launch("mariadb-install-db", *settings, "--skip-test-db", "--force"))
    raise "mariadb-install-db failed:\n#{File.read(log)}" unless status.success?
  end

  private

  def settings = ["--no-defaults", "--datadir=#{@directory}/data", "--skip-name-resolve", "--innodb-log-file-size=4M"]
  def command = [program, *settings, "--bind-address=#{HOST}", "--port=#{@port}", "--socket=socket", "--init-file=#{@directory}/init.sql"]
  def kill_signal = :KILL

  def ready?
    Trilogy.new(options).close
    true
  rescue Trilogy::ConnectionError
    false
  end

  # Debian keeps it off a user's PATH.
  def program = Dir["/usr/sbin/mariadbd"].first || "mariadbd"
end
